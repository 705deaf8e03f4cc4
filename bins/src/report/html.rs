//! `--report`: one page that needs nothing else, and may load and run nothing.

use std::{collections::BTreeSet, env};

use nvm_gpu::internals::units::Bytes;
use serde_json::{Value, json};

use super::{Report, fio::quoted, plots, terminal};

const HEAD: &str = r#"<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 900px; margin: 2em auto; padding: 0 1em; color: #1a1a1a; background: #fff }
h1, code, .facts td { overflow-wrap: anywhere }
code span { display: inline-block }
h2 { margin-top: 1.6em; font-size: 1.15em }
table { border-collapse: collapse; width: 100% }
th, td { padding: .3em .6em; border-bottom: 1px solid #ddd; text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap }
th:first-child, td:first-child, .facts td { text-align: left }
.facts td + td { white-space: normal; width: 100% }
.wide { overflow-x: auto }
.warning { background: #fff4d6; border-left: 4px solid #e69f00; padding: .4em .8em }
svg { max-width: 100%; height: auto }
</style>
"#;

/// What the page says of the run and the machine, and where that is in the JSON object.
const FACTS: [(&str, &str); 13] = [
    ("Drive", "/ctrl"),
    ("Model", "/model"),
    ("Kind of drive", "/drive"),
    ("Engine", "/engine"),
    ("Initiator", "/initiator"),
    ("Path", "/path"),
    ("Doorbell", "/doorbell"),
    ("Queue scope", "/queue_scope"),
    ("Verified", "/verified"),
    ("GPU", "/machine/gpu"),
    ("CPU", "/machine/cpu"),
    ("CPUs", "/machine/cpus"),
    ("Linux", "/machine/kernel"),
];

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn row(tag: &str, cells: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let cells: String =
        cells.into_iter().map(|cell| format!("<{tag}>{}</{tag}>", escape(cell.as_ref()))).collect();
    format!("<tr>{cells}</tr>\n")
}

/// Each word is a box, or lines would break after a flag's dashes.
fn code(command: &str) -> String {
    let words: Vec<_> =
        command.split(' ').map(|word| format!("<span>{}</span>", escape(word))).collect();
    format!("<code>{}</code>", words.join(" "))
}

fn table(heads: &[&str], reports: &[Report], cells: fn(&Report) -> Vec<String>) -> String {
    let rows: String = reports.iter().map(|report| row("td", cells(report))).collect();
    format!("<div class=\"wide\"><table>{}{rows}</table></div>", row("th", heads))
}

/// The heads of [`workload`].
const WORKLOAD: [&str; 8] =
    ["run", "order", "size", "threads", "queues", "depth", "commands", "time"];

fn workload(report: &Report) -> Vec<String> {
    let (of, number) = (report.workload, |value: Option<u32>| value.map(|value| value.to_string()));
    vec![
        report.label(),
        if of.random { "random" } else { "sequential" }.into(),
        Bytes(of.io_size).to_string(),
        of.threads.to_string(),
        number(of.queues).unwrap_or_default(),
        number(of.depth).unwrap_or_default(),
        report.commands.to_string(),
        terminal::time(report.seconds * 1e9),
    ]
}

fn temperature(reports: &[Report]) -> Option<String> {
    let all = reports.iter().flat_map(|report| &report.timeline).filter_map(|one| one.celsius);
    let (least, most) = (all.clone().min()?, all.max()?);
    Some(if least == most { format!("{most} °C") } else { format!("{least} to {most} °C") })
}

fn facts(reports: &[Report]) -> String {
    let object = json!(reports[0]);
    let fact = |(name, place): (&str, &str)| match object.pointer(place)? {
        Value::Null => None,
        Value::String(text) => Some(row("td", [name, text])),
        Value::Bool(yes) => Some(row("td", [name, if *yes { "yes" } else { "no" }])),
        other => Some(row("td", [name, &other.to_string()])),
    };
    let of_pcie =
        [("PCIe ceiling", terminal::ceiling(reports)), ("Temperature", temperature(reports))];
    let of_pcie = of_pcie.into_iter().filter_map(|(name, text)| Some(row("td", [name, &text?])));
    FACTS.into_iter().filter_map(fact).chain(of_pcie).collect()
}

pub fn page(tool: &str, reports: &[Report]) -> String {
    let title = escape(&format!("{tool} on {}", reports[0].ctrl));
    let mut page = format!("{HEAD}<title>{title}</title>\n<h1>{title}</h1>\n");
    for warning in reports.iter().flat_map(|report| &report.warnings).collect::<BTreeSet<_>>() {
        page += &format!("<p class=\"warning\">Warning: {}</p>\n", escape(warning));
    }
    let mut section = |heading: &str, body: &str| page += &format!("<h2>{heading}</h2>\n{body}\n");
    section("Results", &table(&terminal::HEADS, reports, terminal::row));
    if let Some(plot) = plots::latency(reports) {
        section("Latency by percentile", &plot);
    }
    let commands = plots::throughput(reports, "commands a second", |iops, _| iops);
    section(
        "Throughput",
        &(commands + &plots::throughput(reports, "bytes a second", |_, bytes| bytes)),
    );
    section("Workload", &table(&WORKLOAD, reports, workload));
    section("Measured on", &format!("<table class=\"facts\">{}</table>", facts(reports)));
    let arguments = env::args_os().skip(1).map(|word| quoted(&word, "/._-+=:,@"));
    let own = [tool.into()].into_iter().chain(arguments).collect::<Vec<_>>().join(" ");
    section(&format!("The command, in version {}", env!("CARGO_PKG_VERSION")), &code(&own));
    let job = |report: &Report| {
        format!("<tr><td>{}</td><td>{}</td></tr>\n", report.label(), code(&report.fio))
    };
    let jobs: String = reports.iter().map(job).collect();
    section("The same job with fio", &format!("<table class=\"facts\">{jobs}</table>"));
    page + "</html>\n"
}
