//! What a soak comes to: which route to use, and the options that choose it.

use std::{fmt, sync::Arc, time::Duration};

use nvm_gpu::{
    Result,
    internals::{
        cuda::Device,
        queue::{Candidates, Path, PeerSupport, QueueConfig, Route},
        volume::Volume,
    },
};
use serde_json::{Value, json};

use super::{
    findings::Findings,
    soak::{Soak, Trial},
};
use crate::machine::{self, topology};

/// A later route must be this much faster to be preferred to an earlier one.
const MARGIN: f64 = 1.1;

pub struct Verdict {
    trials: Vec<Trial>,
    /// The direct route that a program gets, since it can name only the path.
    programs_route: Route,
    link: Option<u64>,
    caveats: Vec<&'static str>,
}

impl Verdict {
    /// Soaks `drive` for `duration` in all, and adds a finding for each route.
    pub(super) fn reach(
        drive: &Volume,
        gpu: &Arc<dyn Device>,
        duration: Duration,
        findings: &mut Findings,
    ) -> Result<Self> {
        let (soak, mut trials) = (Soak::new(drive, gpu)?, Vec::new());
        let link = drive.members()[0].transport().pci_address().and_then(topology::link_ceiling);
        let routes = soak.routes();
        for &route in &routes {
            let trial = soak.run(route, duration / routes.len() as u32)?;
            findings.add([trial.check(link)])?;
            trials.push(trial);
        }
        let direct = QueueConfig { path: Some(Path::Direct), ..QueueConfig::default() };
        let support = PeerSupport::of(&machine::current(), gpu.info(), drive);
        let programs_route = Candidates::new(gpu.info(), drive, &direct, support)?.routes[0];
        let caveats = [
            (gpu.info().is_simulator(), "the CPU simulator ran, so this shows nothing about a GPU"),
            (!drive.crosses_pcie(), "a software controller answered, and made no peer transfer"),
            (soak.sample.is_blank, "the sample is all zeros, so the rates may not be the media's"),
        ];
        let caveats =
            caveats.into_iter().filter_map(|(holds, text)| holds.then_some(text)).collect();
        Ok(Self { trials, programs_route, link, caveats })
    }

    /// The sound route to use among those that are `allowed`, and its fastest depth.
    fn best(&self, allowed: impl Fn(Route) -> bool) -> Option<(&Trial, u32)> {
        let sound = self.trials.iter().filter(|trial| allowed(trial.route)).filter_map(|trial| {
            let (small, large) = trial.peaks()?;
            Some((trial, small.depth, small.bytes_per_second + large.bytes_per_second))
        });
        let best = sound.reduce(|best, next| if next.2 > MARGIN * best.2 { next } else { best });
        best.map(|(trial, depth, _)| (trial, depth))
    }

    /// For `nvm-cuda-bench`.
    fn flags(&self) -> Option<String> {
        let (Trial { route, .. }, depth) = self.best(|_| true)?;
        let Route { path, sq, ordering, .. } = route;
        let rest = format!(" --sq={sq} --ordering={ordering}");
        Some(format!(
            "--path={path}{} --threads={depth}",
            if route.is_staged() { "" } else { &rest }
        ))
    }

    /// The `path` and `in_flight` for a program.
    fn options(&self) -> Option<(Path, u32)> {
        let is_reachable = |route: Route| route.is_staged() || route == self.programs_route;
        self.best(is_reachable).map(|(trial, depth)| (trial.route.path, depth))
    }

    fn sentence(&self) -> String {
        let Some((best, _)) = self.best(|_| true) else {
            return "No route is sound: do not read this drive with this GPU.".into();
        };
        let failed = self.trials.iter().filter(|trial| trial.has_failed()).count();
        let others = match failed {
            0 => "No route failed".into(),
            _ => format!("{failed} of {} routes failed", self.trials.len()),
        };
        format!(
            "{others}. The best sound route is: {}, with {} reads checked.",
            best.route,
            best.reads()
        )
    }

    /// The keys are an interface.
    pub(super) fn to_json(&self) -> Value {
        let options =
            |(path, depth): (Path, u32)| json!({ "path": path.to_string(), "in_flight": depth });
        json!({
            "link_bytes_per_second": self.link,
            "routes": self.trials.iter().map(Trial::to_json).collect::<Vec<_>>(),
            "verdict": self.sentence(),
            "flags": self.flags(),
            "options": self.options().map(options),
            "caveats": self.caveats,
        })
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Verdict         {}", self.sentence())?;
        self.flags().iter().try_for_each(|flags| write!(f, "\nnvm-cuda-bench  {flags}"))?;
        if let Some((path, depth)) = self.options() {
            write!(f, "\nPrograms        open with the {path} path and in_flight={depth}")?;
        }
        self.caveats.iter().try_for_each(|caveat| write!(f, "\nNote            {caveat}"))
    }
}
