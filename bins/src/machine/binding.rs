//! Moving a drive to the helper module or to VFIO, and back to the driver that it had.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use nvm_gpu::{
    Error, Result, error,
    internals::{
        system::{HELPER_DRIVER, PciDrive, VFIO_DRIVER, read},
        wait::Backoff,
    },
};

use super::holders::{self, Holder};

/// Bindings end at a reboot, and so does what is kept here.
const RECORDS: &str = "/run/nvm-gpu";
/// udev opens every new disk for a moment.
const BRIEF_OPEN: Duration = Duration::from_secs(1);
/// How long Linux's driver gets to start a controller, and then to find a namespace.
const LINUX_START: Duration = Duration::from_secs(30);
const LINUX_SCAN: Duration = Duration::from_secs(2);

/// What [`bind`] or [`unbind`] did.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Move {
    /// The driver before.
    pub from: Option<String>,
    /// The driver now. It is the same if there was nothing to do.
    pub to: Option<String>,
}

/// A drive's place before it was first bound, and the driver that it was last given to.
struct Record {
    driver: Option<String>,
    driver_override: Option<String>,
    given_to: String,
}

fn refused(what: String, cause: io::Error) -> Error {
    let denied = [io::ErrorKind::PermissionDenied, io::ErrorKind::ReadOnlyFilesystem];
    let is_denied = denied.contains(&cause.kind());
    let error = Error::os(what, cause);
    if is_denied { error.with_help("run as root, outside any container") } else { error }
}

/// Writes a line to an attribute, in the one call that sysfs wants.
fn store(path: &Path, value: &str) -> Result<()> {
    let file = OpenOptions::new().write(true).truncate(true).open(path);
    file.and_then(|mut file| file.write_all(format!("{value}\n").as_bytes()))
        .map_err(|cause| refused(format!("cannot write {}", path.display()), cause))
}

fn record_path(drive: &PciDrive) -> PathBuf {
    drive.machine.path(RECORDS).join(drive.address().to_string())
}

/// Its record, unless someone has since moved the drive by other means.
fn record(drive: &PciDrive) -> Option<Record> {
    let text = read(record_path(drive))?;
    let value = |key| {
        let value = text.lines().find_map(|line| line.strip_prefix(key))?;
        (!value.is_empty()).then(|| value.to_owned())
    };
    let given_to = value("given_to=")?;
    let holder = drive.device().driver().or_else(|| drive.device().driver_override());
    let (driver, driver_override) = (value("driver="), value("driver_override="));
    (holder? == given_to).then_some(Record { driver, driver_override, given_to })
}

fn keep(drive: &PciDrive, record: &Record) -> Result<()> {
    let [driver, driver_override] =
        [&record.driver, &record.driver_override].map(|name| name.as_deref().unwrap_or(""));
    let given_to = &record.given_to;
    let text = format!("driver={driver}\ndriver_override={driver_override}\ngiven_to={given_to}\n");
    let path = record_path(drive);
    fs::create_dir_all(drive.machine.path(RECORDS))
        .and_then(|()| fs::write(&path, text))
        .map_err(|cause| refused(format!("cannot write {}", path.display()), cause))
}

fn check_loaded(drive: &PciDrive, driver: &str) -> Result<()> {
    if drive.machine.path("/sys/bus/pci/drivers").join(driver).exists() {
        return Ok(());
    }
    Err(match driver {
        HELPER_DRIVER => error!(Unsupported, "the helper module is not loaded")
            .with_help("load it with scripts/insmod.sh, or pass --driver=vfio-pci"),
        _ => error!(Unsupported, "{driver} is not loaded")
            .with_help(format!("run `modprobe {driver}`")),
    })
}

/// An error that names what is using the drive, or else files that keep it from being mounted.
fn check_free(drive: &PciDrive) -> Result<Vec<File>> {
    let mut holders = Vec::new();
    Backoff::SLEEP.until(BRIEF_OPEN, || {
        holders = holders::holders(drive);
        holders.is_empty() || holders.iter().any(|it| !matches!(it, Holder::Process(..)))
    });
    if holders.is_empty() {
        match holders::claim(drive)? {
            Ok(claims) => return Ok(claims),
            Err(holder) => holders.push(holder),
        }
    }
    let list = |text: fn(&Holder) -> String| holders.iter().map(text).collect::<Vec<_>>();
    Err(error!(Invalid, "{}", list(Holder::to_string).join("; "))
        .with_help(list(Holder::remedy).join("; ")))
}

/// Takes the drive from its driver, and offers it to `driver`, or to whichever wants it.
fn offer(drive: &PciDrive, driver: Option<&str>) -> Result<()> {
    // First, so that nothing else can take the drive in between.
    store(&drive.device().file("driver_override"), driver.unwrap_or(""))?;
    detach(drive)?;
    store(&drive.machine.path("/sys/bus/pci/drivers_probe"), &drive.address().to_string())?;
    if let Some(driver) = driver.filter(|&it| drive.device().driver().as_deref() != Some(it)) {
        return Err(error!(Os, "{driver} did not take it").with_help("dmesg has the reason"));
    }
    // Linux's driver carries on in the background, and the caller may want the disks next.
    let state = || drive.linux_attribute("state");
    Backoff::SLEEP.until(LINUX_START, || {
        !matches!(state().as_deref(), Some("new" | "resetting" | "connecting"))
    });
    Backoff::SLEEP
        .until(LINUX_SCAN, || state().as_deref() != Some("live") || !drive.disks().is_empty());
    Ok(())
}

fn detach(drive: &PciDrive) -> Result<()> {
    if drive.device().driver().is_none() {
        return Ok(());
    }
    store(&drive.device().file("driver/unbind"), &drive.address().to_string())
}

/// Gives the drive to `driver` or to none, and leaves it with this override.
fn put_back(drive: &PciDrive, driver: Option<&str>, driver_override: Option<&str>) -> Result<()> {
    let moved = if driver.is_some() { offer(drive, driver) } else { detach(drive) };
    moved.and(store(&drive.device().file("driver_override"), driver_override.unwrap_or("")))
}

fn prepare_to_bind(drive: &PciDrive, driver: &str) -> Result<Vec<File>> {
    let claims = check_free(drive)?;
    if driver == VFIO_DRIVER && drive.device().iommu_group().is_none() {
        return Err(error!(Unsupported, "VFIO needs an IOMMU, and the drive is behind none")
            .with_help(
                "enable it in the firmware and with intel_iommu=on, or use the helper module",
            ));
    }
    check_loaded(drive, driver).map(|()| claims)
}

fn cannot_bind(drive: &PciDrive, error: Error) -> Error {
    error.context(format!("cannot bind {}", drive.address()))
}

/// The refusal that [`bind`] would give, with nothing changed.
pub fn check_bind(drive: &PciDrive, driver: &str) -> Result<()> {
    if drive.device().driver().as_deref() == Some(driver) {
        return Ok(());
    }
    prepare_to_bind(drive, driver).map(drop).map_err(|error| cannot_bind(drive, error))
}

/// Gives the drive to `driver`, unless it is in use. If that fails, it is put back.
pub fn bind(drive: &PciDrive, driver: &str) -> Result<Move> {
    let (from, from_override) = (drive.device().driver(), drive.device().driver_override());
    if from.as_deref() != Some(driver) {
        take(drive, driver, from.as_deref(), from_override.as_deref())
            .map_err(|error| cannot_bind(drive, error))?;
    }
    Ok(Move { from, to: drive.device().driver() })
}

fn take(
    drive: &PciDrive,
    driver: &str,
    from: Option<&str>,
    from_override: Option<&str>,
) -> Result<()> {
    let claims = prepare_to_bind(drive, driver)?;
    let earlier = record(drive);
    let (first, first_override) = match &earlier {
        Some(record) => (record.driver.clone(), record.driver_override.clone()),
        None => (from.map(Into::into), from_override.map(Into::into)),
    };
    keep(
        drive,
        &Record { driver: first, driver_override: first_override, given_to: driver.into() },
    )?;
    let taken = offer(drive, Some(driver));
    drop(claims);
    taken.inspect_err(|_| {
        // The error to report is the first.
        if drive.device().driver().as_deref() != from || from.is_none() {
            let _ = put_back(drive, from, from_override);
        } else {
            let _ = store(&drive.device().file("driver_override"), from_override.unwrap_or(""));
        }
        match &earlier {
            Some(record) => drop(keep(drive, record)),
            None => drop(fs::remove_file(record_path(drive))),
        }
    })
}

/// Gives the drive back to the driver that it had before [`bind`]. One that reached
/// the helper module by other means goes to whichever wants it, and any other is left alone.
pub fn unbind(drive: &PciDrive) -> Result<Move> {
    let from = drive.device().driver();
    give_back(drive)
        .map_err(|error| error.context(format!("cannot unbind {}", drive.address())))?;
    Ok(Move { from, to: drive.device().driver() })
}

fn give_back(drive: &PciDrive) -> Result<()> {
    let holder = drive.device().driver().or_else(|| drive.device().driver_override());
    let record = record(drive);
    if record.is_none() && holder.as_deref() != Some(HELPER_DRIVER) {
        return Ok(());
    }
    check_free(drive)?;
    match record {
        Some(Record { driver, driver_override, .. }) => {
            driver.iter().try_for_each(|driver| check_loaded(drive, driver))?;
            put_back(drive, driver.as_deref(), driver_override.as_deref())?;
        }
        None => offer(drive, None)?,
    }
    // One that stays is ignored, since it names a driver that the drive has left.
    let _ = fs::remove_file(record_path(drive));
    Ok(())
}
