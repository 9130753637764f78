//! `heeler check`, and through it the config reader.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/check/samples").join(name)
}

/// The output of a file that is accepted, or the error for one that is not.
fn check(file: &Path, options: &[&str]) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_heeler"));
    command.arg("check").arg(file).args(options).env("STORE", "redis://:hunter2@127.0.0.1");
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(!stdout.contains("hunter2") && !stderr.contains("hunter2"), "{stdout}{stderr}");
    match output.status.code() {
        Some(0) => Ok(stdout),
        Some(1) => Err(stderr),
        status => panic!("{status:?}: {stderr}"),
    }
}

fn settings(file: &Path) -> Result<Value, String> {
    check(file, &["--json"]).map(|text| serde_json::from_str(&text).unwrap())
}

fn settings_of(text: impl AsRef<[u8]>) -> Result<Value, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    settings(file.path())
}

#[test]
fn every_sample_gets_its_verdict_and_reads_the_same_however_it_is_saved() {
    let verdicts = std::fs::read_to_string(sample("verdicts.tsv")).unwrap();
    let verdicts: Vec<_> =
        verdicts.lines().skip(1).filter_map(|row| row.split_once('\t')).collect();
    assert_eq!(verdicts.len(), 44);
    for (name, verdict) in verdicts {
        match settings(&sample(name)) {
            Ok(expected) => {
                assert_ne!(verdict, "reject", "{name}");
                let text = std::fs::read_to_string(sample(name)).unwrap();
                let windows =
                    format!("\u{feff}# saved on Windows\n{text}\n").replace('\n', " \r\n");
                assert_eq!(settings_of(windows).as_ref(), Ok(&expected), "{name}");
                let printed = check(&sample(name), &[]).unwrap();
                assert_eq!(settings_of(printed), Ok(expected), "{name}");
            }
            Err(error) => {
                assert_ne!(verdict, "accept", "{error}");
                assert!(error.contains(&format!("{name}: line ")), "{error}");
            }
        }
    }
}

#[test]
fn values_mean_what_they_do_in_envoy() {
    let workers = |name| settings(&sample(name)).unwrap()["watchdogs"]["worker_watchdog"].take();
    assert_eq!(
        workers("05_all_fields.yaml"),
        json!({
            "miss_timeout_ms": 100, "megamiss_timeout_ms": 500, "kill_timeout_ms": 4000,
            "max_kill_timeout_jitter_ms": 1000, "multikill_timeout_ms": 2000,
            "multikill_threshold": 60.0, "actions": [],
        })
    );
    for same in ["01_example_with_ms.yaml", "07_snake_case.json", "10_duration_seconds_nanos.yaml"]
    {
        assert_eq!(workers(same), workers("02_example_in_seconds.yaml"));
    }
    assert_eq!(workers("20_duration_null.yaml"), workers("03_empty.yaml"));
    assert_eq!(workers("03_empty.yaml")["kill_timeout_ms"], 0);
    assert_eq!(workers("13_duration_minutes.yaml")["kill_timeout_ms"], 60_000);
    assert_eq!(workers("24_percent_sign.yaml")["multikill_threshold"], 50.0);
    assert_eq!(workers("51_yaml_merge_key.yaml")["miss_timeout_ms"], 500);
    assert_eq!(
        workers("34_actions_all_three.yaml")["actions"],
        json!([
            {"event": "miss", "run": "backtrace", "cooldown_duration_ms": 5000},
            {"event": "megamiss", "run": "profile", "profile_path": "profiles",
             "profile_duration_ms": 2000, "max_profiles": 3},
            {"event": "kill", "run": "abort", "wait_duration_ms": 1000},
        ])
    );
    let warnings = settings(&sample("21_thresholds_out_of_order.yaml")).unwrap()["warnings"].take();
    assert_eq!(warnings[0], "group workers: miss_timeout is longer than megamiss_timeout");
}

#[test]
fn a_refusal_names_the_line_the_field_and_the_mend() {
    for (name, refusal) in [
        (
            "12_duration_bare_number.yaml",
            "line 3: watchdogs.worker_watchdog.kill_timeout: \"2\" is not a duration: it has no unit; \
             write 300ms, 1.5s or 2m",
        ),
        (
            "28_unknown_field.yaml",
            "line 3: watchdogs.worker_watchdog.mega_miss_timeout: there is no such field; write \
             megamiss_timeout",
        ),
        (
            "33_duplicate_key.yaml",
            "line 4: watchdogs.worker_watchdog.miss_timeout: it is also set on line 3; keep one",
        ),
        (
            "37_action_event_bad_name.yaml",
            "line 4: watchdogs.worker_watchdog.actions[0].event: \"MEGA_MISS\" is not an event; write \
             MISS, MEGAMISS, MULTIKILL or KILL",
        ),
    ] {
        let file = sample(name);
        assert_eq!(settings(&file), Err(format!("heeler: {}: {refusal}\n", file.display())));
    }
}

#[test]
fn named_groups_own_actions_and_secrets_load_and_the_secrets_stay_hidden() {
    let settings = settings_of(
        "watchdogs:\n  groups:\n    io:\n      actions: [{event: stall, custom: page}]\n\
         store: env:STORE\nalerts:\n- webhook: http://127.0.0.1/hunter2\n",
    );
    let settings = settings.unwrap();
    assert_eq!(
        settings["watchdogs"]["io"]["actions"],
        json!([{"event": "megamiss", "custom": "page"}])
    );
    assert_eq!((&settings["store"], &settings["alerts"]), (&json!("***"), &json!(["webhook"])));
    for mistake in [
        "store: \"redis://:hunter2@host\nalerts: [",
        "store: mysql://:hunter2@host",
        "store:redis://:hunter2@host: x",
        "store: env:UNSET_ON_PURPOSE",
        "alerts: [\"webhook=http://127.0.0.1/hunter2\"]",
        "alerts: [{slak: \"http://127.0.0.1/hunter2\"}]",
        "alerts: [{webhook:http://127.0.0.1/hunter2}]",
    ] {
        assert!(settings_of(mistake).unwrap_err().contains("line "), "{mistake}");
    }
}

#[test]
fn a_routing_key_may_be_all_digits() {
    let settings = settings_of(format!("alerts:\n- pagerduty: {}\n", "12".repeat(16)));
    assert_eq!(settings.unwrap()["alerts"], json!(["pagerduty"]));
}

#[test]
fn files_past_the_limits_are_refused() {
    let levels = (1..12).map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(9)));
    let bomb = format!("a0: &a0 [x]\n{}", levels.collect::<String>());
    assert!(settings_of(bomb).unwrap_err().contains("too big or too deep"));
    assert!(settings_of("[".repeat(100_000)).unwrap_err().contains("line 1"));
    assert!(settings(Path::new("/dev/zero")).unwrap_err().contains("larger than 1048576 bytes"));
    assert!(settings_of(b"\xff\xfe{\0}\0").unwrap_err().contains("save it as UTF-8"));
    assert!(settings(&sample("absent.yaml")).unwrap_err().contains("absent.yaml: cannot read it"));
}
