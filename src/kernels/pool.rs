//! The threads that kernels run on.
//!
//! A layer takes tens of microseconds, less than waking a sleeping thread, so workers spin briefly
//! between jobs and only then sleep. A job never waits for a worker that has not started on it:
//! its tasks are stolen, so a busy machine slows a run down instead of stalling it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// How long an idle worker stays awake: longer than the sampler's work between two evaluations.
const PATIENCE: Duration = Duration::from_micros(500);

type Work<'a> = dyn Fn(usize, usize) + Sync + 'a;

/// The low bits of a ticket count tasks, and the others count jobs.
const TASKS: u64 = (1 << 24) - 1;

// A cache line takes 40 to 250 ns to pass from one core to another, so a job moves as few as it can.

/// What the caller writes and the workers watch.
#[derive(Default)]
#[repr(align(128))]
struct Board {
    /// The latest job, and how many tasks it has.
    ticket: AtomicU64,
    /// Its work, which lives until all of its tasks are done.
    work: AtomicPtr<&'static Work<'static>>,
    panicked: AtomicBool,
    stop: AtomicBool,
}

/// What one thread writes, unless it is robbed.
#[derive(Default)]
#[repr(align(128))]
struct Desk {
    /// The job that was last taken from here, and the next task in this thread's share of it.
    ticket: AtomicU64,
    /// The tasks that this thread has ever done.
    done: AtomicUsize,
}

struct Shared {
    board: Board,
    desks: Vec<Desk>,
}

impl Shared {
    /// Takes the next task in `owner`'s share of the job, if the job is still on and there is one.
    fn claim(&self, job: u64, owner: usize) -> Option<usize> {
        let [first, end] =
            [owner, owner + 1].map(|thread| (thread as u64 * (job & TASKS)).div_ceil(self.desks.len() as u64));
        let next = |ticket: u64| if ticket & !TASKS == job & !TASKS { ticket & TASKS } else { first };
        let claimed = self.desks[owner].ticket.fetch_update(AcqRel, Acquire, |ticket| {
            (next(ticket) < end && self.board.ticket.load(Acquire) == job).then(|| job & !TASKS | (next(ticket) + 1))
        });
        claimed.ok().map(|ticket| next(ticket) as usize)
    }

    /// Runs this thread's share in order, which keeps weights streaming, and then steals.
    fn drain(&self, thread: usize, job: u64) {
        for owner in (thread..self.desks.len()).chain(0..thread) {
            let mut done = 0;
            while let Some(task) = self.claim(job, owner) {
                // SAFETY: the caller of `run` waits for this task, and so keeps the work alive.
                let work = unsafe { *self.board.work.load(Relaxed) };
                if catch_unwind(AssertUnwindSafe(|| work(task, thread))).is_err() {
                    self.board.panicked.store(true, Relaxed);
                }
                done += 1;
            }
            if done > 0 {
                self.desks[thread].done.fetch_add(done, Release);
            }
        }
    }

    fn serve(&self, thread: usize) {
        let (board, mut served) = (&self.board, 0);
        while !board.stop.load(Relaxed) {
            let idle_since = Instant::now();
            spin_until(
                || board.ticket.load(Relaxed) != served || board.stop.load(Relaxed),
                || if idle_since.elapsed() > PATIENCE { std::thread::park() } else { std::thread::yield_now() },
            );
            served = board.ticket.load(Acquire);
            self.drain(thread, served);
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
    /// The tasks that have ever been handed out.
    issued: usize,
}

impl Pool {
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let desks = (0..threads.max(1)).map(|_| Desk::default()).collect();
        let mut pool =
            Self { shared: Arc::new(Shared { board: Board::default(), desks }), workers: Vec::new(), issued: 0 };
        for thread in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let builder = std::thread::Builder::new().name(format!("fewstep-{thread}"));
            pool.workers.push(builder.spawn(move || shared.serve(thread))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.desks.len()
    }

    /// Calls `work(task, thread)` once for each task, and returns when all are done.
    pub(super) fn run(&mut self, tasks: usize, work: &Work) {
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).for_each(|task| work(task, 0));
        }
        if tasks as u64 > TASKS {
            // A ticket cannot count so many, so they go as several jobs.
            let most = TASKS as usize;
            for start in (0..tasks).step_by(most) {
                self.run(most.min(tasks - start), &|task, thread| work(start + task, thread));
            }
            return;
        }
        let Shared { board, desks } = &*self.shared;
        let job = (board.ticket.load(Relaxed) | TASKS).wrapping_add(1 + tasks as u64);
        self.issued = self.issued.wrapping_add(tasks);
        board.work.store((&raw const work).cast_mut().cast(), Relaxed);
        board.ticket.store(job, Release);
        self.wake();
        self.shared.drain(0, job);
        let done = || desks.iter().fold(0usize, |sum, desk| sum.wrapping_add(desk.done.load(Acquire)));
        spin_until(|| done() == self.issued, std::thread::yield_now);
        assert!(!(board.panicked.load(Relaxed) && board.panicked.swap(false, Relaxed)), "a kernel panicked");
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
        self.shared.board.stop.store(true, Relaxed);
        self.wake();
        for worker in self.workers.drain(..) {
            // A worker catches its jobs' panics, so there is no error to pass on.
            let _ = worker.join();
        }
    }
}
