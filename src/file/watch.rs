//! inotify, which names the files that have been opened or written since the last call.
//!
//! A user has only 128 instances, and closing one is slow. So a process has one, and keeps it.

use std::{
    collections::{BTreeMap, HashMap},
    mem, process, ptr,
    sync::{
        Arc,
        atomic::{AtomicPtr, Ordering::SeqCst},
    },
};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor},
};
use parking_lot::Mutex;
use std::{os::fd::AsFd, sync::Once, thread, time::Duration};

use super::{OpenFile, sigbus::stay_loaded};

/// Linux queues 16,384 events by default, which takes busy readers many times as long as this.
const DELIVERY_INTERVAL: Duration = Duration::from_millis(2);

/// What has happened to one file.
#[derive(Clone, Copy, Default)]
pub struct Events {
    /// A call has written or truncated the file. A store through a mapping raises no event.
    pub was_modified: bool,
    /// A descriptor or a mapping that could write the file has gone.
    pub writer_has_closed: bool,
    /// The opens less the closes. Linux merges like events that follow each other, so this is a hint.
    pub opens: i32,
}

/// The events of one set's files.
#[derive(Default)]
pub struct Inbox {
    /// By the number of each file that has had any.
    pub events: BTreeMap<usize, Events>,
    /// Whether Linux has dropped events, of any file.
    pub has_overflowed: bool,
}

/// One file of one set.
struct Subscriber {
    inbox: Arc<Mutex<Inbox>>,
    number: usize,
}

struct Instance {
    process: u32,
    inotify: Inotify,
    /// Several sets may have one file. The lock is held while events are read and handed out.
    subscribers: Mutex<HashMap<WatchDescriptor, Vec<Subscriber>>>,
    has_thread: Once,
}

impl Instance {
    /// The instance of this process. A forked child makes its own, and must take no lock to find that out.
    fn get() -> Option<&'static Self> {
        static CURRENT: AtomicPtr<Instance> = AtomicPtr::new(ptr::null_mut());
        loop {
            let known = CURRENT.load(SeqCst);
            // SAFETY: an instance that has been published is never freed.
            if let Some(own) = unsafe { known.as_ref() }.filter(|it| it.process == process::id()) {
                return Some(own);
            }
            let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok()?;
            let new = Self {
                process: process::id(),
                inotify,
                subscribers: Mutex::default(),
                has_thread: Once::new(),
            };
            let new = Box::into_raw(Box::new(new));
            if CURRENT.compare_exchange(known, new, SeqCst, SeqCst).is_err() {
                // SAFETY: another thread was first, so this box was never published.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }

    /// Delivers events as they come, for as long as the process lives.
    fn deliver_for_ever(&self) {
        loop {
            // A failure only means that the sleep is all there is to this round's wait.
            let _ = poll(
                &mut [PollFd::new(self.inotify.as_fd(), PollFlags::POLLIN)],
                PollTimeout::NONE,
            );
            self.deliver();
            thread::sleep(DELIVERY_INTERVAL);
        }
    }

    /// Hands all events so far to their sets.
    fn deliver(&self) {
        let subscribers = self.subscribers.lock();
        while let Ok(events) = self.inotify.read_events() {
            for event in events {
                if event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW) {
                    for subscriber in subscribers.values().flatten() {
                        subscriber.inbox.lock().has_overflowed = true;
                    }
                }
                for subscriber in subscribers.get(&event.wd).into_iter().flatten() {
                    let mut inbox = subscriber.inbox.lock();
                    let seen = inbox.events.entry(subscriber.number).or_default();
                    seen.was_modified |= event.mask.contains(AddWatchFlags::IN_MODIFY);
                    seen.writer_has_closed |= event.mask.contains(AddWatchFlags::IN_CLOSE_WRITE);
                    seen.opens += i32::from(event.mask.contains(AddWatchFlags::IN_OPEN));
                    seen.opens -= i32::from(event.mask.intersects(AddWatchFlags::IN_CLOSE));
                }
            }
        }
    }
}

/// The watches on one set's files.
pub struct Watches {
    instance: Option<&'static Instance>,
    inbox: Arc<Mutex<Inbox>>,
    descriptors: Vec<WatchDescriptor>,
}

impl Watches {
    pub fn new() -> Self {
        Self { instance: Instance::get(), inbox: Arc::default(), descriptors: Vec::new() }
    }

    /// Has a thread keep Linux's queue of events short. Each reader of a large set opens files all the time,
    /// which would overflow the queue between two calls, and an overflow costs a look at every file.
    pub fn deliver_in_background(&self) {
        let Some(instance) = self.instance else { return };
        instance.has_thread.call_once(|| {
            stay_loaded();
            // Without the thread, calls are slower and no less right.
            let _ = thread::Builder::new()
                .name("nvm-inotify".into())
                .spawn(|| instance.deliver_for_ever());
        });
    }

    /// Watches `file` under `number`. Returns whether it can, which the user's limits may prevent.
    pub fn add(&mut self, number: usize, file: &OpenFile) -> bool {
        let Some(instance) = self.instance else { return false };
        // Another set may watch the file already, and its earlier events are not ours.
        instance.deliver();
        let wanted = AddWatchFlags::IN_OPEN
            | AddWatchFlags::IN_CLOSE
            | AddWatchFlags::IN_MODIFY
            | AddWatchFlags::IN_ATTRIB;
        let mut subscribers = instance.subscribers.lock();
        let Ok(descriptor) = instance.inotify.add_watch(&file.descriptor_path(), wanted) else {
            return false;
        };
        let subscriber = Subscriber { inbox: self.inbox.clone(), number };
        subscribers.entry(descriptor).or_default().push(subscriber);
        self.descriptors.push(descriptor);
        true
    }

    /// Takes the events so far.
    pub fn take(&self) -> Inbox {
        self.deliver();
        mem::take(&mut self.inbox.lock())
    }

    /// Takes the events so far of the file `number` alone.
    pub fn take_of(&self, number: usize) -> Events {
        self.deliver();
        self.inbox.lock().events.remove(&number).unwrap_or_default()
    }

    fn deliver(&self) {
        if let Some(instance) = self.instance {
            instance.deliver();
        }
    }
}

impl Drop for Watches {
    fn drop(&mut self) {
        let Some(instance) = self.instance.filter(|it| it.process == process::id()) else { return };
        for descriptor in &self.descriptors {
            let mut subscribers = instance.subscribers.lock();
            let Some(list) = subscribers.get_mut(descriptor) else { continue };
            list.retain(|subscriber| !Arc::ptr_eq(&subscriber.inbox, &self.inbox));
            if list.is_empty() {
                subscribers.remove(descriptor);
                // Linux has removed the watch already if its file has gone.
                let _ = instance.inotify.rm_watch(*descriptor);
            }
            drop(subscribers);
            // Each removal is an event, and a large set's would overflow the queue.
            instance.deliver();
        }
    }
}
