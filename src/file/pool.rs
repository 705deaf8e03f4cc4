//! Blocking I/O on as many threads as there are tasks, so that the disk sees the queue's depth.

use std::{collections::VecDeque, sync::Arc, thread, time::Duration};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::system::block_file_size_signal;

/// These threads wait for the disk rather than compute, so the CPU count is no limit for them.
const MOST_THREADS: usize = 256;
/// A thread that has had no task for this long ends.
const IDLE_TIME: Duration = Duration::from_millis(500);

type Task = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Queue {
    tasks: VecDeque<Task>,
    threads: usize,
    idle_threads: usize,
}

#[derive(Default)]
pub struct Pool {
    queue: Mutex<Queue>,
    has_task: Condvar,
}

impl Pool {
    /// Runs `task` on a thread of the pool, or on this one if there is none to be had.
    pub fn run(self: &Arc<Self>, task: impl FnOnce() + Send + 'static) {
        let mut queue = self.queue.lock();
        if queue.tasks.len() >= queue.idle_threads && queue.threads < MOST_THREADS {
            let pool = self.clone();
            let builder = thread::Builder::new().name("nvm-file".into()).stack_size(128 << 10);
            if builder.spawn(move || pool.serve()).is_ok() {
                queue.threads += 1;
            } else if queue.threads == 0 {
                drop(queue);
                return task();
            }
        }
        queue.tasks.push_back(Box::new(task));
        self.has_task.notify_one();
    }

    fn serve(&self) {
        block_file_size_signal();
        let mut queue = self.queue.lock();
        loop {
            if let Some(task) = queue.tasks.pop_front() {
                MutexGuard::unlocked(&mut queue, task);
                continue;
            }
            queue.idle_threads += 1;
            let waited = self.has_task.wait_for(&mut queue, IDLE_TIME);
            queue.idle_threads -= 1;
            if waited.timed_out() && queue.tasks.is_empty() {
                queue.threads -= 1;
                return;
            }
        }
    }
}
