//! `nvm-ctl serve` on `emu`. The guests have the helper module, the export and leases.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    os::unix::{fs::PermissionsExt, net::UnixStream},
    path::PathBuf,
    process::{Child, Command, Output, Stdio},
    thread,
    time::Duration,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use nvm_gpu::internals::{
    transport::shared::{
        Client, Socket,
        protocol::{Reply, Request},
    },
    volume::{self, Target, VolumeOptions},
    wait::Backoff,
};
use nvm_gpu_tools::serve::{
    SharedDrive,
    block_io::{BlockIo, Operation},
};
use serde_json::Value;
use tempfile::TempDir;

const CTL: &str = env!("CARGO_BIN_EXE_nvm-ctl");
const GPU_BENCH: &str = env!("CARGO_BIN_EXE_nvm-cuda-bench");
const CPU_BENCH: &str = env!("CARGO_BIN_EXE_nvm-latency-bench");
const PATIENCE: Duration = Duration::from_secs(60);

struct Server {
    process: Child,
    sockets: TempDir,
}

fn signal(process: &Child, signal: Signal) {
    kill(Pid::from_raw(process.id() as i32), signal).unwrap();
}

#[track_caller]
fn assert_ends(output: Output, code: i32, text: &str) {
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(code) && said.contains(text), "{}: {said}", output.status);
}

impl Server {
    fn start(arguments: &str) -> Self {
        let (sockets, mut command) = (TempDir::new().unwrap(), Command::new(CTL));
        command.arg("serve").args(arguments.split(' ')).env("NVM_SOCKETS", sockets.path());
        let (mut process, mut line) =
            (command.stdout(Stdio::piped()).spawn().unwrap(), String::new());
        BufReader::new(process.stdout.take().unwrap()).read_line(&mut line).unwrap();
        assert!(line.starts_with("serving emu"), "{line}");
        Self { process, sockets }
    }

    fn socket(&self) -> PathBuf {
        self.sockets.path().join("emu.sock")
    }

    fn command(&self, tool: &str, arguments: &str) -> Command {
        let mut command = Command::new(tool);
        command.args(arguments.split(' ')).env("NVM_SOCKETS", self.sockets.path());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn run(&self, tool: &str, arguments: &str) -> Output {
        self.command(tool, arguments).output().unwrap()
    }

    fn status(&self) -> Value {
        serde_json::from_slice::<Value>(&self.run(CTL, "list --json").stdout).unwrap()["servers"][0]
            .take()
    }

    /// Waits until this many clients have queues, and no other is left.
    #[track_caller]
    fn await_clients(&self, count: usize) {
        let is_so = || {
            let clients = Client::status(&self.socket()).unwrap().unwrap().clients;
            clients.len() == count && clients.iter().all(|client| client.queue_pairs > 0)
        };
        assert!(Backoff::SLEEP.until(PATIENCE, is_so), "{}", self.status());
    }

    /// A verified benchmark, from the CPU if `number` is odd.
    fn reader(&self, number: usize, duration: &str) -> Child {
        let (tool, own) =
            [(GPU_BENCH, "--gpu=cpu --threads=32"), (CPU_BENCH, "--cpus=none")][number % 2];
        self.command(tool, &format!("--ctrl=emu --verify --duration={duration} {own}"))
            .spawn()
            .unwrap()
    }

    fn client(&self) -> Client {
        Client::attach(&self.socket()).unwrap().unwrap().0
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

#[test]
fn eight_processes_read_while_smart_answers_and_a_killed_one_harms_nobody() {
    let server = Server::start("emu:latency=1ms --clients=9");
    let mut victim = server.reader(0, "60s");
    server.await_clients(1);
    let readers: Vec<_> = (0..8).map(|number| server.reader(number, "3s")).collect();
    server.await_clients(9);
    assert_ends(server.run(CTL, "smart --ctrl=emu"), 0, "");
    let listed = String::from_utf8(server.run(CTL, "list").stdout).unwrap();
    assert!(listed.contains(&format!("process {} (nvm-cuda-bench)", victim.id())), "{listed}");
    victim.kill().unwrap();
    victim.wait().unwrap();
    readers.into_iter().for_each(|reader| assert_ends(reader.wait_with_output().unwrap(), 0, ""));
    server.await_clients(0);
    assert_eq!(server.status()["resets"], 0);
}

#[test]
fn clients_see_each_others_writes_and_an_emu_with_keys_is_private() {
    let server = Server::start("emu");
    let file = server.sockets.path().join("data");
    fs::write(&file, [7; 8192]).unwrap();
    let with_file = |verb: &str| server.run(CTL, &format!("{verb} --input={}", file.display()));
    assert_ends(with_file("write --ctrl=emu"), 0, "");
    assert_ends(with_file("verify --ctrl=emu"), 0, "");
    assert_ends(with_file("verify --ctrl=emu:size=1M"), 1, "block 0");
}

#[test]
fn when_the_server_ends_every_client_gets_an_error() {
    for (how, code) in [(Signal::SIGKILL, None), (Signal::SIGTERM, Some(0))] {
        let mut server = Server::start("emu:latency=1ms");
        let readers = [0, 1].map(|number| server.reader(number, "60s"));
        server.await_clients(2);
        signal(&server.process, how);
        assert_eq!(server.process.wait().unwrap().code(), code);
        for reader in readers {
            assert_ends(reader.wait_with_output().unwrap(), 1, "error: ");
        }
        // A socket that was left behind is no server.
        assert_ends(server.reader(0, "10ms").wait_with_output().unwrap(), 0, "");
    }
}

#[test]
fn a_timeout_stays_local_and_a_fatal_status_costs_one_reset() {
    for (fault, said, resets) in [("drop=20", "complet", 0), ("fatal=20", "fatal status", 1)] {
        let server = Server::start(&format!("emu:{fault}"));
        let bench = "--gpu=cpu --ctrl=emu --verify --timeout=1s --threads=32 --chunks=4";
        assert_ends(server.run(GPU_BENCH, bench), 1, said);
        assert_ends(server.run(GPU_BENCH, bench), 0, "");
        assert_eq!(server.status()["resets"], resets, "{fault}");
    }
}

#[test]
fn a_client_gets_its_share_and_cannot_name_anothers_queues() {
    let server = Server::start("emu:queues=32 --clients=4");
    let (first, second) = (server.client(), server.client());
    let set = first.number(&Request::Reserve { count: 8 }, &[]).unwrap() as u16;
    let refusal = |client: &Client, request| client.call(&request, &[]).unwrap_err().to_string();
    assert!(refusal(&first, Request::Reserve { count: 1 }).contains("share of emu is 8"));
    assert!(refusal(&second, Request::Reserve { count: u32::MAX }).contains("share"));
    let create = Request::Create { set, sq_entries: 2, cq_entries: 2, rings: vec![(0, 0); 8] };
    let lease = Request::Lease { set, ranges: vec![] };
    for request in [create, lease, Request::Delete { set }, Request::Release { set }] {
        assert!(refusal(&second, request).contains("of this client's"));
    }
    let mut delete_sq = [0; 16];
    delete_sq[10] = set.into();
    assert!(refusal(&second, Request::Admin { command: delete_sq }).contains("owns the queues"));
    assert_eq!(server.status()["clients"][0]["queue_pairs"], 8);
}

#[test]
fn nonsense_and_stalls_harm_only_their_sender() {
    let server = Server::start("emu");
    let connect = |bytes: &[u8]| {
        let mut stream = UnixStream::connect(server.socket()).unwrap();
        stream.write_all(bytes).unwrap();
        Socket(stream)
    };
    let refusal = |socket: &Socket| {
        socket.receive::<Reply>().unwrap().0.unwrap_err().into_error().to_string()
    };
    let _stalled = [connect(b""), connect(b"\x10"), connect(b"\x10\0\0\0{")];
    assert!(refusal(&connect(b"\xff\xff\xff\xff")).contains("too long"));
    assert!(refusal(&connect(b"\x02\0\0\0{}")).contains("no known message"));
    let future = connect(b"");
    future.send(&Request::Hello { version: 99 }, &[]).unwrap();
    assert!(refusal(&future).contains("version 1, and not 99"));
    future.send(&Request::Attach, &[]).unwrap();
    assert!(refusal(&future).contains("first say its version"));
    assert_ends(server.reader(0, "10ms").wait_with_output().unwrap(), 0, "");
}

#[test]
fn an_idle_server_sleeps() {
    let server = Server::start("emu");
    assert_ends(server.reader(1, "10ms").wait_with_output().unwrap(), 0, "");
    let wakeups = || {
        let tasks = fs::read_dir(format!("/proc/{}/task", server.process.id())).unwrap();
        let statuses =
            tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join("status")).ok());
        let switches =
            |status: String| status.lines().filter(|it| it.contains("ctxt")).collect::<String>();
        statuses.map(switches).collect::<String>()
    };
    let is_asleep = || {
        let before = wakeups();
        thread::sleep(Duration::from_millis(500));
        wakeups() == before
    };
    assert!(Backoff::SLEEP.until(PATIENCE, is_asleep));
}

#[test]
fn what_cannot_be_served_is_refused() {
    let server = Server::start("emu");
    assert_eq!(fs::metadata(server.socket()).unwrap().permissions().mode() & 0o777, 0o600);
    assert_ends(server.run(CTL, "serve emu"), 1, "has a server already");
    assert_ends(server.run(CTL, "serve /etc/passwd"), 2, "no drive of the helper module");
    assert_ends(server.run(CTL, "serve emu --group=no-such-group"), 1, "there is no group");
    assert_ends(server.reader(0, "10ms").wait_with_output().unwrap(), 0, "");
}

#[test]
fn the_export_repeats_its_requests_after_a_reset() {
    let options = VolumeOptions { writable: true, ..VolumeOptions::default() };
    let target = Target::parse("emu:fatal=2,error-lba=900".as_ref()).unwrap();
    let drive = SharedDrive::new(volume::own_controller(&target, &options).unwrap(), 8).unwrap();
    let mut io = BlockIo::new(&drive, 1).unwrap();
    let run = |io: &mut BlockIo, tag, operation| {
        io.start(tag, &operation);
        Backoff::SLEEP.poll(PATIENCE, || io.poll()).unwrap()
    };
    for blocks in [1, 9, 17, 512] {
        let (data, mut found) = (vec![blocks as u8 | 0x80; 512 * blocks], vec![0; 512 * blocks]);
        io.buffer(3).write(0, &data);
        assert_eq!(run(&mut io, 3, Operation::Write(5..5 + blocks as u64, true)), (3, true));
        assert_eq!(run(&mut io, 4, Operation::Read(5..5 + blocks as u64)), (4, true));
        io.buffer(4).read(0, &mut found);
        assert!(found == data);
    }
    assert_eq!(run(&mut io, 0, Operation::Read(900..901)), (0, false));
    assert_eq!((run(&mut io, 0, Operation::Flush), drive.status().resets), ((0, true), 1));
}

#[test]
fn a_served_drive_is_guarded_and_its_samples_are_owned_up_to() {
    let server = Server::start("emu:size=1G");
    let bench = "--gpu=cpu --ctrl=emu --rw=write --random --chunks=1";
    assert_ends(server.run(GPU_BENCH, bench), 0, "only samples of emu were checked for data: 1008");
    let small = server.run(CTL, "fill --ctrl=emu --length=1M");
    assert!(small.status.success() && !String::from_utf8_lossy(&small.stderr).contains("samples"));
    assert_ends(server.run(CTL, "write --ctrl=emu --input=/bin/sh"), 0, "wrote");
    assert_ends(server.run(GPU_BENCH, bench), 1, "holds data");
}
