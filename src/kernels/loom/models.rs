//! Runs the real thread pool under loom, which tries the interleavings and the stale reads that the memory model
//! allows. Every model ends by dropping its pool, so every one also checks that the workers shut down.

#[path = "../pool.rs"]
mod pool;
mod sync;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use loom::cell::UnsafeCell;

use pool::Pool;
use sync::AtomicBool;

/// Checks `model` with workers that sleep as soon as they are idle, and with workers that never sleep.
fn check(preemptions: usize, model: fn()) {
    for idle_time in [Duration::MAX, Duration::ZERO] {
        check_with_idle_time(idle_time, preemptions, model);
    }
}

fn check_with_idle_time(idle_time: Duration, preemptions: usize, model: fn()) {
    sync::IDLE_TIME.set(idle_time);
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(model);
}

/// A counter in plain memory. Loom fails the model if two accesses to it are not ordered.
struct Counter(UnsafeCell<usize>);

// SAFETY: loom runs one thread at a time, and panics before an access that would be a data race.
unsafe impl Sync for Counter {}

impl Counter {
    fn zeros(count: usize) -> Vec<Self> {
        (0..count).map(|_| Self(UnsafeCell::new(0))).collect()
    }

    fn increment(&self) {
        // SAFETY: the pointer is to the cell's own value, and loom has checked that the access is exclusive.
        self.0.with_mut(|value| unsafe { *value += 1 });
    }

    fn get(&self) -> usize {
        // SAFETY: the pointer is to the cell's own value, and loom has checked that no write races with this.
        self.0.with(|value| unsafe { *value })
    }
}

/// Checks that each task runs once, that writes pass from the caller to the tasks and back, and that no two tasks use
/// one thread's scratch at a time.
fn run_and_count(pool: &mut Pool, tasks: usize) {
    let runs = Counter::zeros(tasks);
    let scratch = Counter::zeros(pool.threads());
    pool.run(tasks, &|task, thread| {
        runs[task].increment();
        scratch[thread].increment();
    });
    assert!(runs.iter().all(|runs| runs.get() == 1));
    assert_eq!(scratch.iter().map(Counter::get).sum::<usize>(), tasks);
}

#[test]
fn each_task_runs_once_and_the_caller_sees_its_writes() {
    check(4, || run_and_count(&mut Pool::new(2).unwrap(), 3));
}

#[test]
fn two_workers_steal_from_each_other() {
    check_with_idle_time(Duration::MAX, 2, || run_and_count(&mut Pool::new(3).unwrap(), 3));
}

#[test]
fn a_late_worker_does_not_mix_up_two_runs() {
    check(3, || {
        let mut pool = Pool::new(2).unwrap();
        run_and_count(&mut pool, 2);
        run_and_count(&mut pool, 3);
    });
}

/// The caller would steal a sleeping worker's tasks and so hide a lost wake-up. Here the caller's task waits for the
/// worker's, so the run ends only if the worker wakes.
#[test]
fn a_sleeping_worker_wakes_for_every_run() {
    check_with_idle_time(Duration::MAX, 3, || {
        let mut pool = Pool::new(2).unwrap();
        for _ in 0..2 {
            let worker_has_run = AtomicBool::new(false);
            pool.run(2, &|_, thread| {
                if thread == 1 {
                    worker_has_run.store(true, Relaxed);
                }
                while !worker_has_run.load(Relaxed) {
                    sync::yield_now();
                }
            });
        }
    });
}

#[test]
fn an_unused_pool_shuts_down() {
    check(4, || drop(Pool::new(2).unwrap()));
}

#[test]
fn a_panic_reaches_the_caller_and_the_pool_stays_usable() {
    check(2, || {
        let mut pool = Pool::new(2).unwrap();
        let failing = AssertUnwindSafe(|| {
            pool.run(2, &|task, _| {
                if task == 1 {
                    // Unlike `panic!`, this prints nothing.
                    resume_unwind(Box::new(task));
                }
            });
        });
        assert_eq!(catch_unwind(failing).unwrap_err().downcast_ref(), Some(&1usize));
        run_and_count(&mut pool, 2);
    });
}

#[test]
fn for_each_visits_each_item_once() {
    check(2, || {
        let mut items = [0; 2];
        Pool::new(2).unwrap().for_each(&mut [(); 2], &mut items, |(), item| *item += 1);
        assert_eq!(items, [1; 2]);
    });
}
