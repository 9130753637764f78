//! `heeler status`: the status page, in a terminal.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use heeler::Secret;
use serde_json::Value;
use ureq::http::Uri;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: u64 = 128 << 20;
const LISTED_WATCHES: u16 = 50;
const LISTED_INCIDENTS: usize = 10;
/// A longer cell pushes its own row along, and not the whole column.
const WIDEST_COLUMN: usize = 40;

/// Show the watches, locks and recent incidents of a running process
#[derive(clap::Args)]
pub struct Args {
    /// Where it listens: a port on loopback, HOST:PORT, an http:// URL, env:VAR or @FILE
    url: String,
    /// Print the JSON of /status
    #[arg(long)]
    json: bool,
    /// Read the listener's token from this file
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// List only watches whose name contains this
    #[arg(long, value_name = "TEXT")]
    watch: Option<String>,
    /// List this many watches, worst first [default: 50, or 10000 with --json]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(..=10_000))]
    limit: Option<u16>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let url = status_url(Secret::resolve(&args.url)?.expose())?;
    // A URL may hold a password, so messages name only the host and port.
    let host = url.authority().and_then(|authority| authority.as_str().rsplit('@').next());
    let attempt = format!("cannot get the status of {}", host.unwrap_or_default());
    let status = fetch(&url, &args).context(attempt)?;
    let lines = match args.json {
        true => serde_json::to_string_pretty(&status)?.split('\n').map(str::to_owned).collect(),
        false => report(&status),
    };
    let mut stdout = io::BufWriter::new(io::stdout().lock());
    lines.iter().try_for_each(|line| writeln!(stdout, "{}", printable(line)))?;
    stdout.flush()?;
    Ok(ExitCode::SUCCESS)
}

fn status_url(given: &str) -> Result<Uri> {
    let url = match given.parse::<u16>() {
        Ok(port) => format!("http://127.0.0.1:{port}"),
        Err(_) if given.contains("://") => given.to_owned(),
        Err(_) => format!("http://{given}"),
    };
    let forms = "write a port, HOST:PORT or http://HOST:PORT";
    let url: Uri = url.parse().with_context(|| format!("the URL is not valid; {forms}"))?;
    ensure!(url.scheme_str() == Some("http"), "the listener speaks only plain HTTP; {forms}");
    let authority = url.authority().map_or("", |authority| authority.as_str());
    let has_port = authority.rsplit(['@', ']']).next().is_some_and(|end| end.contains(':'));
    let is_number = url.host().is_none_or(|host| host.bytes().all(|byte| byte.is_ascii_digit()));
    ensure!(!is_number && has_port == url.port().is_some(), "the URL is not valid; {forms}");
    let base = url.path().trim_end_matches('/').trim_end_matches("/status");
    Ok(format!("http://{authority}{base}/status").parse()?)
}

fn fetch(url: &Uri, args: &Args) -> Result<Value> {
    // The token goes to the address that was given, and to no proxy or redirect.
    let config = ureq::Agent::config_builder().proxy(None).max_redirects(0);
    let agent =
        config.timeout_global(Some(TIMEOUT)).http_status_as_error(false).build().new_agent();
    let mut request = agent.get(url).query_pairs(args.watch.as_ref().map(|text| ("watch", text)));
    if let Some(limit) = args.limit.or((!args.json).then_some(LISTED_WATCHES)) {
        request = request.query("limit", limit.to_string());
    }
    if let Some(path) = &args.token_file {
        let token = Secret::resolve(&format!("@{}", path.display()))?;
        request = request.header("Authorization", format!("Bearer {}", token.expose()));
    }
    let mut response = request.call()?;
    let body = response.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_to_vec()?;
    match response.status().as_u16() {
        200 => {}
        401 if args.token_file.is_some() => bail!("it refused the token"),
        401 => bail!("it needs a token; pass --token-file"),
        code => {
            let reason = String::from_utf8_lossy(&body[..body.len().min(200)]);
            bail!("it answered {code}: {}", printable(reason.trim()))
        }
    }
    let status = serde_json::from_slice::<Value>(&body).ok();
    status.filter(|status| status["watches"].is_array()).context("the answer is not heeler's")
}

/// Spells out what could move the cursor or reorder a line, in a form that is valid in JSON too.
fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        match c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            true => shown += &format!("\\u{:04x}", u32::from(c)),
            false => shown.push(c),
        }
    }
    shown
}

fn text(value: &Value) -> String {
    match value {
        Value::String(text) => printable(text),
        Value::Null => "-".to_owned(),
        other => other.to_string(),
    }
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A field of `item`, as a duration where its name ends in a unit.
fn field(item: &Value, key: &str) -> String {
    let length = match item[key].as_u64() {
        Some(millis) if key.ends_with("_ms") => Duration::from_millis(millis),
        Some(micros) if key.ends_with("_us") => Duration::from_micros(micros),
        _ => return text(&item[key]),
    };
    if length.is_zero() { "0s".to_owned() } else { format!("{length:.1?}").replace(".0", "") }
}

fn report(status: &Value) -> Vec<String> {
    let [program, pid, headline] = ["program", "pid", "headline"].map(|key| text(&status[key]));
    let health = if status["live"] == true { "healthy" } else { "UNHEALTHY" };
    let readiness = if status["ready"] == true { "ready" } else { "not ready" };
    let mut lines = vec![format!("{program} (pid {pid}): {health}, {readiness}. {headline}.")];
    let finding = &status["finding"];
    if finding["kind"] != "unknown" {
        lines.push(format!("{}. {}", text(&finding["title"]), text(&finding["text"])));
    }

    let watches = items(&status["watches"]);
    let columns = ["name", "group", "state", "silent_ms", "limit_ms", "misses", "stalls"];
    lines.extend(table("watch", &columns, watches));
    match status["matching"].as_u64().unwrap_or(0).saturating_sub(watches.len() as u64) {
        0 => {}
        more => lines.push(format!("... and {more} more; see --watch and --limit")),
    }

    let histograms = items(&status["loops"]).iter().flat_map(|each| {
        items(&each["histograms"]).iter().filter_map(|histogram| {
            let mut row = histogram.as_object()?.clone();
            row.insert("name".into(), each["name"].clone());
            Some(Value::Object(row))
        })
    });
    let columns = ["name", "measure", "count", "p50_us", "p99_us", "max_us"];
    lines.extend(table("loop", &columns, &histograms.collect::<Vec<_>>()));
    let columns = ["name", "breaker", "standby", "successes", "errors", "panics", "restarts"];
    lines.extend(table("poller", &columns, items(&status["pollers"])));

    let (locks, totals) = (&status["locks"], ["held", "waiting", "acquired", "lost"]);
    if totals.iter().any(|key| locks[key].as_u64() > Some(0)) {
        let totals = totals.map(|key| format!("{} {key}", locks[key]));
        lines.extend([String::new(), format!("Locks: {}", totals.join(", "))]);
    }
    lines.extend(table("lock", &["name", "remaining_ms", "token"], items(&locks["sample"])));
    lines.extend(table("alerts to", &["sink", "sent", "failed"], items(&status["alerts"])));
    lines.extend(incidents(items(&status["incidents"])));
    lines
}

/// Columns named by their keys, but for the first, after a blank line. Nothing without rows.
fn table(title: &str, keys: &[&str], rows: &[Value]) -> Vec<String> {
    if rows.is_empty() {
        return Vec::new();
    }
    let names = keys[1..].iter().map(|key| key.trim_end_matches("_ms").trim_end_matches("_us"));
    let mut cells =
        vec![[title].into_iter().chain(names).map(str::to_uppercase).collect::<Vec<_>>()];
    cells.extend(rows.iter().map(|row| keys.iter().map(|key| field(row, key)).collect()));
    let widest = |column: usize| cells.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<_> =
        (0..keys.len()).filter_map(widest).map(|width| width.min(WIDEST_COLUMN)).collect();
    let lines = cells.iter().map(|row| {
        let padded = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
        padded.collect::<String>().trim_end().to_owned()
    });
    [String::new()].into_iter().chain(lines).collect()
}

/// The latest few, with the stack and output of the newest alarm that has either.
fn incidents(incidents: &[Value]) -> Vec<String> {
    let has_evidence =
        |incident: &Value| incident["stack"].is_string() || incident["output"].is_string();
    let opened = incidents.iter().position(|each| each["alarm"] == true && has_evidence(each));
    let mut lines = Vec::new();
    for (index, incident) in incidents.iter().enumerate() {
        if index == 0 {
            lines.extend([String::new(), "INCIDENTS, NEWEST FIRST".to_owned()]);
        } else if index >= LISTED_INCIDENTS && opened != Some(index) {
            continue;
        }
        lines.push(format!("{}  {}", text(&incident["time"]), text(&incident["message"])));
        lines.extend(incident["summary"].as_str().map(|summary| format!("  {summary}")));
        if opened == Some(index) {
            let lines_of = |key| incident[key].as_str().unwrap_or_default().lines();
            lines.extend(lines_of("last_beat").map(|place| format!("  last beat at {place}")));
            lines.extend(lines_of("stack").map(str::to_owned));
            lines.extend(lines_of("output").map(|line| format!("  | {line}")));
        }
    }
    lines
}
