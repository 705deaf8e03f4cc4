//! For the guests: a client that reads the test pattern in launch after launch, until it is killed. It
//! keeps the counts of those that succeeded and failed in the file STATUS, and exits if its server has gone.

#[path = "../src/script/command.rs"]
mod command;
#[rustfmt::skip]
#[path = "../src/script/sys.rs"]
mod sys;

use std::{env, error::Error, fs, thread, time::Duration};

use nvm_gpu::{Command, OpenOptions, QueueOptions, internals::pattern};
// It has the kernel.
use nvm_gpu_tests as _;

fn main() -> Result<(), Box<dyn Error>> {
    let [_, name, status] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: guest-rank DRIVE STATUS".into());
    };
    let drive = OpenOptions::new().timeout(Duration::from_secs(3)).open(name)?;
    let queues = QueueOptions::new().requests(4).create_raw(&drive, &nvm_gpu_sim::shared_gpu())?;
    let (mut good, mut bad) = (0, 0);
    loop {
        let read = |_| {
            (Command { opcode: 2, cdw10: fastrand::u32(..256), ..Command::default() }, vec![0; 512])
        };
        let mut reads = [0, 1, 2, 3].map(read);
        match command::send(&queues, &mut reads).1 {
            Ok(()) => {
                for (command, data) in reads {
                    let mut expected = vec![0; 512];
                    pattern::fill(&mut expected, 512 * u64::from(command.cdw10), data[6].into());
                    assert!(data == expected, "block {} is wrong", command.cdw10);
                }
                good += 1;
            }
            Err(error) if error.message().contains("server has ended") => {
                return Err(error.to_string().into());
            }
            Err(error) => {
                eprintln!("{error}");
                bad += 1;
            }
        }
        fs::write(format!("{status}.new"), format!("{good} {bad}\n"))?;
        fs::rename(format!("{status}.new"), status)?;
        thread::sleep(Duration::from_millis(500));
    }
}
