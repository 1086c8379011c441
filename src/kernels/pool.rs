//! The threads that kernels run on.
//!
//! A layer takes tens of microseconds, less than waking a sleeping thread, so workers spin briefly
//! between jobs and only then sleep. A job never waits for a worker that has not started on it:
//! its tasks are stolen, so a busy machine slows a run down instead of stalling it.

use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// How long an idle worker stays awake: longer than the sampler's work between two evaluations.
const PATIENCE: Duration = Duration::from_micros(500);

type Work<'a> = dyn Fn(usize, usize) + Sync + 'a;

/// A counter on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicUsize);

struct Shared {
    /// Odd while a job is open.
    epoch: Counter,
    /// Workers that may be reading `job`.
    inside: Counter,
    /// The next task in each thread's share of the job.
    cursors: Vec<Counter>,
    /// The number of tasks, and the work.
    job: UnsafeCell<(usize, &'static Work<'static>)>,
    panicked: AtomicBool,
    stop: AtomicBool,
}

// SAFETY: `job` is written only while the epoch is even and no worker is inside.
unsafe impl Sync for Shared {}

impl Shared {
    fn first_task(&self, thread: usize, tasks: usize) -> usize {
        (thread * tasks).div_ceil(self.cursors.len())
    }

    /// Runs this thread's share in order, which keeps weights streaming, and then steals.
    fn drain(&self, thread: usize, tasks: usize, work: &Work) {
        let threads = self.cursors.len();
        let run = || {
            for owner in (thread..threads).chain(0..thread) {
                let (cursor, end) = (&self.cursors[owner].0, self.first_task(owner + 1, tasks));
                while cursor.load(Relaxed) < end {
                    let task = cursor.fetch_add(1, Relaxed);
                    if task < end {
                        work(task, thread);
                    }
                }
            }
        };
        if catch_unwind(AssertUnwindSafe(run)).is_err() {
            self.panicked.store(true, Relaxed);
        }
    }

    fn serve(&self, thread: usize) {
        let mut served = 0;
        while !self.stop.load(SeqCst) {
            let mut epoch = 0;
            let idle_since = Instant::now();
            spin_until(
                || {
                    epoch = self.epoch.0.load(SeqCst);
                    epoch % 2 == 1 && epoch != served || self.stop.load(Relaxed)
                },
                || if idle_since.elapsed() > PATIENCE { std::thread::park() } else { std::thread::yield_now() },
            );
            served = epoch;
            self.inside.0.fetch_add(1, SeqCst);
            if epoch % 2 == 1 && self.epoch.0.load(SeqCst) == epoch {
                // SAFETY: the job is open, and its owner waits for `inside` to reach zero.
                let (tasks, work) = unsafe { *self.job.get() };
                self.drain(thread, tasks, work);
            }
            self.inside.0.fetch_sub(1, SeqCst);
        }
    }
}

/// Spins until `done`, calling `rest` every few microseconds.
fn spin_until(mut done: impl FnMut() -> bool, rest: impl Fn()) {
    let mut spins = 0u32;
    while !done() {
        spins = spins.wrapping_add(1);
        if spins.is_multiple_of(256) { rest() } else { std::hint::spin_loop() }
    }
}

/// A fixed set of threads, of which the caller is the first.
pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

impl Pool {
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let shared = Arc::new(Shared {
            epoch: Counter::default(),
            inside: Counter::default(),
            cursors: (0..threads.max(1)).map(|_| Counter::default()).collect(),
            job: UnsafeCell::new((0, &|_, _| ())),
            panicked: AtomicBool::new(false),
            stop: AtomicBool::new(false),
        });
        let mut pool = Self { shared, workers: Vec::new() };
        for thread in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let builder = std::thread::Builder::new().name(format!("fewstep-{thread}"));
            pool.workers.push(builder.spawn(move || shared.serve(thread))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.cursors.len()
    }

    /// Calls `work(task, thread)` once for each task, and returns when all are done.
    pub(super) fn run(&mut self, tasks: usize, work: &Work) {
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).for_each(|task| work(task, 0));
        }
        let shared = &*self.shared;
        for (thread, cursor) in shared.cursors.iter().enumerate() {
            cursor.0.store(shared.first_task(thread, tasks), Relaxed);
        }
        // SAFETY: no job is open, and this one is closed and left before `work`'s borrow ends.
        unsafe { *shared.job.get() = (tasks, std::mem::transmute::<&Work, &'static Work<'static>>(work)) };
        shared.epoch.0.fetch_add(1, SeqCst);
        self.wake();
        shared.drain(0, tasks, work);
        shared.epoch.0.fetch_add(1, SeqCst);
        spin_until(|| shared.inside.0.load(SeqCst) == 0, std::thread::yield_now);
        assert!(!shared.panicked.swap(false, Relaxed), "a kernel panicked");
    }

    /// Calls `work` once on each item, with the state of the thread that takes it.
    pub fn for_each<S: Send, T: Send>(
        &mut self,
        states: &mut [S],
        items: &mut [T],
        work: impl Fn(&mut S, &mut T) + Sync,
    ) {
        // No lock is ever contended.
        let (states, items): (Vec<_>, Vec<_>) =
            (states.iter_mut().map(Mutex::new).collect(), items.iter_mut().map(Mutex::new).collect());
        self.run(items.len(), &|task, thread| {
            if let (Ok(mut state), Ok(mut item)) = (states[thread].lock(), items[task].lock()) {
                work(&mut state, &mut item);
            }
        });
    }

    fn wake(&self) {
        self.workers.iter().for_each(|worker| worker.thread().unpark());
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stop.store(true, SeqCst);
        self.wake();
        for worker in self.workers.drain(..) {
            // A worker catches its jobs' panics, so there is no error to pass on.
            let _ = worker.join();
        }
    }
}
