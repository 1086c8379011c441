//! The thread pool that kernels run on.
//!
//! A layer takes tens of microseconds, which is less than waking a sleeping thread. So the crate has its own pool,
//! whose workers spin between batches of tasks and only then sleep. Each thread has a queue with an equal share of a
//! batch, and steals from the other queues when its own is empty. A batch never waits for a worker that has not started
//! on it, so a busy machine slows a run down instead of stalling it.
//!
//! A cache line takes 40 to 250 ns to pass from one core to another. The shared state is therefore grouped by the
//! thread that writes it, and each group is aligned to two lines, since CPUs fetch lines in pairs.
//!
//! `tools/test-loom.sh` checks this file with loom, so it must import nothing from the crate but `sync`.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use super::sync::{self, AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Instant, JoinHandle, Mutex};

/// How long an idle worker spins before it sleeps. Half a millisecond outlasts the sampler's work between two
/// evaluations, so the workers stay awake for a whole image and use no CPU time after it.
const SPIN_TIME: Duration = Duration::from_micros(500);

/// The body of a batch, which is called with the index of a task and the index of the thread that runs it.
type Work<'a> = dyn Fn(usize, usize) + Sync + 'a;

/// The sequence number of a batch and a count of tasks, in one word so that they change atomically together.
#[derive(Clone, Copy, PartialEq, Eq)]
struct BatchCount(u64);

impl BatchCount {
    /// The count is in the low 24 bits.
    const MAX_COUNT: usize = (1 << 24) - 1;
    const COUNT_MASK: u64 = Self::MAX_COUNT as u64;

    fn count(self) -> usize {
        (self.0 & Self::COUNT_MASK) as usize
    }

    fn with_count(self, count: usize) -> Self {
        Self(self.0 & !Self::COUNT_MASK | count as u64)
    }

    fn is_same_batch(self, other: Self) -> bool {
        self.with_count(0) == other.with_count(0)
    }

    /// The next sequence number, with a count of zero.
    fn next_batch(self) -> Self {
        Self((self.0 | Self::COUNT_MASK).wrapping_add(1))
    }
}

/// What the caller of [`Pool::run`] publishes and the workers poll.
#[derive(Default)]
#[repr(align(128))]
struct Control {
    /// A [`BatchCount`] of the latest batch and its number of tasks.
    batch: AtomicU64,
    /// The latest batch's work. It is on the caller's stack, and is valid only while that batch has unfinished tasks.
    work: AtomicPtr<&'static Work<'static>>,
    /// Whether [`Shared::panics`] holds anything, so that a normal run takes no lock.
    has_panicked: AtomicBool,
    shutdown: AtomicBool,
}

/// One thread's share of the tasks. Other threads write to it only when they steal.
#[derive(Default)]
#[repr(align(128))]
struct Queue {
    /// A [`BatchCount`] of the last batch that a task was taken from, and the index of the next task. Nobody resets it
    /// between batches: a cursor from an earlier batch means that the whole share is still there.
    cursor: AtomicU64,
    /// The tasks that this queue's thread has finished since the pool was made, from any queue.
    finished: AtomicUsize,
}

struct Shared {
    control: Control,
    queues: Vec<Queue>,
    /// The payloads of the running batch's panics. All are kept until the batch ends, because dropping one may panic.
    panics: Mutex<Vec<Box<dyn Any + Send>>>,
}

impl Shared {
    /// Takes the next task from `owner`'s queue, unless the queue is empty or the batch is over.
    fn claim(&self, batch: BatchCount, owner: usize) -> Option<usize> {
        let share_start =
            |thread: usize| (thread as u64 * batch.count() as u64).div_ceil(self.queues.len() as u64) as usize;
        let first = share_start(owner);
        let end = share_start(owner + 1);
        let next_task = |cursor: BatchCount| if cursor.is_same_batch(batch) { cursor.count() } else { first };
        #[allow(deprecated, reason = "loom, which also compiles this file, lacks `try_update`")]
        let previous = self.queues[owner].cursor.fetch_update(AcqRel, Acquire, |cursor| {
            let task = next_task(BatchCount(cursor));
            // A late worker may find a cursor from a newer batch, which it must not take for an older one. Having
            // acquired that cursor, it also sees that the published batch has changed.
            let is_claimable = task < end && BatchCount(self.control.batch.load(Acquire)) == batch;
            is_claimable.then(|| batch.with_count(task + 1).0)
        });
        previous.ok().map(|cursor| next_task(BatchCount(cursor)))
    }

    /// Runs this thread's share in order, so that weights are read sequentially, and then steals from the others.
    fn run_tasks(&self, thread: usize, batch: BatchCount) {
        for owner in (thread..self.queues.len()).chain(0..thread) {
            let mut finished = 0;
            while let Some(task) = self.claim(batch, owner) {
                // SAFETY: `claim` acquired `control.batch`, which was released after `control.work` was stored. The
                // claimed task is not yet counted as finished, so `Pool::run` is still waiting: it has neither
                // replaced the pointer nor ended the borrow behind it. The work is `Sync`.
                let work = unsafe { *self.control.work.load(Relaxed) };
                if let Err(payload) = catch_unwind(AssertUnwindSafe(|| work(task, thread))) {
                    self.panics.lock().unwrap_or_else(PoisonError::into_inner).push(payload);
                    self.control.has_panicked.store(true, Relaxed);
                }
                finished += 1;
            }
            if finished > 0 {
                // This releases the tasks' writes, and `has_panicked`, to the caller.
                self.queues[thread].finished.fetch_add(finished, Release);
            }
        }
    }

    fn finished_tasks(&self) -> usize {
        self.queues.iter().fold(0, |sum, queue| sum.wrapping_add(queue.finished.load(Acquire)))
    }

    /// Continues the first panic of the batch that has just ended, if there was one.
    fn propagate_panic(&self) {
        if self.control.has_panicked.load(Relaxed) {
            self.control.has_panicked.store(false, Relaxed);
            let mut payloads = std::mem::take(&mut *self.panics.lock().unwrap_or_else(PoisonError::into_inner));
            resume_unwind(payloads.swap_remove(0));
        }
    }

    fn worker_loop(&self, thread: usize) {
        let control = &self.control;
        let mut batch = BatchCount(0);
        while !control.shutdown.load(Relaxed) {
            let idle_since = Instant::now();
            // No wake-up is lost: the caller unparks every worker after each change, and an unpark that comes before
            // the park makes that return at once.
            spin_until(
                || BatchCount(control.batch.load(Relaxed)) != batch || control.shutdown.load(Relaxed),
                || if idle_since.elapsed() > SPIN_TIME { sync::park() } else { sync::yield_now() },
            );
            batch = BatchCount(control.batch.load(Acquire));
            self.run_tasks(thread, batch);
        }
    }
}

/// Spins until `is_done`, and calls `pause` every few microseconds.
fn spin_until(is_done: impl Fn() -> bool, pause: impl Fn()) {
    let mut spins = 0u32;
    while !is_done() {
        spins = spins.wrapping_add(1);
        if spins.is_multiple_of(sync::SPINS_PER_PAUSE) { pause() } else { sync::spin_loop() }
    }
}

/// A fixed set of threads, of which the caller is thread 0.
pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// The tasks that have been published since the pool was made.
    published_tasks: usize,
}

impl Pool {
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let queues = (0..threads.max(1)).map(|_| Queue::default()).collect();
        let shared = Shared { control: Control::default(), queues, panics: Mutex::new(Vec::new()) };
        // The pool exists first, so that dropping it stops the earlier workers if a later one cannot be started.
        let mut pool = Self { shared: Arc::new(shared), workers: Vec::new(), published_tasks: 0 };
        for thread in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let builder = sync::Builder::new().name(format!("fewstep-{thread}"));
            pool.workers.push(builder.spawn(move || shared.worker_loop(thread))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.queues.len()
    }

    /// Calls `work(task, thread)` for each task in `0..tasks`.
    ///
    /// Unsafe code may rely on these guarantees:
    /// - No task runs twice, and every task runs unless one panics.
    /// - `thread` is below [`Self::threads`], and tasks that run at the same time have different ones.
    /// - The tasks see the caller's earlier writes. When this returns or unwinds, no task is running and the caller
    ///   sees all their writes.
    ///
    /// # Panics
    /// With the payload of the first task that panics. The pool stays usable.
    pub(super) fn run(&mut self, tasks: usize, work: &Work) {
        if tasks <= 1 || self.workers.is_empty() {
            (0..tasks).for_each(|task| work(task, 0));
        } else if tasks <= BatchCount::MAX_COUNT {
            self.run_batch(tasks, work);
        } else {
            for start in (0..tasks).step_by(BatchCount::MAX_COUNT) {
                self.run_batch(BatchCount::MAX_COUNT.min(tasks - start), &|task, thread| work(start + task, thread));
            }
        }
    }

    fn run_batch(&mut self, tasks: usize, work: &Work) {
        let control = &self.shared.control;
        let batch = BatchCount(control.batch.load(Relaxed)).next_batch().with_count(tasks);
        self.published_tasks = self.published_tasks.wrapping_add(tasks);
        // The cast erases the lifetime of `work`. Nothing from here to the end of the wait can unwind.
        control.work.store((&raw const work).cast_mut().cast(), Relaxed);
        control.batch.store(batch.0, Release);
        self.wake_workers();
        self.shared.run_tasks(0, batch);
        spin_until(|| self.shared.finished_tasks() == self.published_tasks, sync::yield_now);
        self.shared.propagate_panic();
    }

    /// Calls `work` once on each item, with the state of the thread that takes it. There is a state for each thread.
    pub fn for_each<S: Send, T: Send>(
        &mut self,
        states: &mut [S],
        items: &mut [T],
        work: impl Fn(&mut S, &mut T) + Sync,
    ) {
        // The locks are never contended. They only hand out the mutable references without unsafe code.
        let states: Vec<_> = states.iter_mut().map(Mutex::new).collect();
        let items: Vec<_> = items.iter_mut().map(Mutex::new).collect();
        self.run(items.len(), &|task, thread| {
            // A state is poisoned only after a panic, which `run` passes on.
            if let (Ok(mut state), Ok(mut item)) = (states[thread].lock(), items[task].lock()) {
                work(&mut state, &mut item);
            }
        });
    }

    fn wake_workers(&self) {
        self.workers.iter().for_each(sync::unpark);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.control.shutdown.store(true, Relaxed);
        self.wake_workers();
        for worker in self.workers.drain(..) {
            // A worker catches its tasks' panics, so there is no error to pass on.
            let _ = worker.join();
        }
    }
}
