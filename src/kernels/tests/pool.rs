//! The thread pool on real threads. Its interleavings are checked by the crate in `loom/`.

use std::panic::{AssertUnwindSafe, catch_unwind, panic_any};
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::kernels::pool::Pool;

#[test]
fn a_panic_reaches_the_caller_with_its_payload_and_the_pool_goes_on() {
    for threads in [1, 3] {
        let mut pool = Pool::new(threads).unwrap();
        for failing_tasks in [0..1, 7..8, 0..9] {
            let work = |task: usize, _| {
                if failing_tasks.contains(&task) {
                    panic_any(task);
                }
            };
            let payload = catch_unwind(AssertUnwindSafe(|| pool.run(9, &work))).unwrap_err();
            assert!(failing_tasks.contains(payload.downcast_ref::<usize>().unwrap()));

            let runs = AtomicUsize::new(0);
            pool.run(9, &|_, _| _ = runs.fetch_add(1, Ordering::Relaxed));
            assert_eq!(runs.into_inner(), 9);
        }
    }
}

#[test]
fn the_pool_takes_more_tasks_than_one_batch_holds() {
    const TASKS: usize = (1 << 24) + 2;
    let last_runs = AtomicUsize::new(0);
    Pool::new(2).unwrap().run(TASKS, &|task, _| {
        if task >= TASKS - 4 {
            last_runs.fetch_add(1, Ordering::Relaxed);
        }
    });
    assert_eq!(last_runs.into_inner(), 4);
}

#[test]
fn the_pool_runs_each_task_once_even_after_sleeping() {
    let mut pool = Pool::new(5).unwrap();
    for tasks in (0..2000).map(|round| round % 23) {
        let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
        pool.run(tasks, &|task, _| _ = runs[task].fetch_add(1, Ordering::Relaxed));
        assert!(runs.iter().all(|runs| runs.load(Ordering::Relaxed) == 1));
        if tasks == 22 {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }
}
