//! Stacks of binaries built in many ways, and of many threads.

use std::process::Command;

use crate::*;

#[test]
fn every_kind_of_c_build_gives_the_same_callers() {
    let builds = [
        "-O0 -g",
        "-O2 -fno-omit-frame-pointer",
        "-O2 -no-pie",
        "-O2 -static",
        "-O2 -fno-asynchronous-unwind-tables",
    ];
    for (index, flags) in builds.into_iter().enumerate() {
        let job =
            start(compile(&format!("build-{index}"), &format!("cc {flags}"), STUCK_C), &["lock"]);
        let json = json_with(&job, &["waiting on a lock"]);
        assert!(functions(&json).ends_with(&["take_ledger", "main"]), "{flags}: {json}");
        if flags.contains("-g") {
            report_with(&job, &[], &["take_ledger at ", "stuck.c:"]);
        }
    }
}

#[test]
fn a_stripped_binary_gives_offsets_that_addr2line_can_name() {
    for (program, function) in [(&*C, "take_ledger"), (&*RUST, "stuck::take_ledger")] {
        let stripped = program.with_extension("stripped");
        assert!(
            Command::new("strip").arg(program).arg("-o").arg(&stripped).status().unwrap().success()
        );
        let job = start(&stripped, &["lock"]);
        report_with(&job, &[], &["on a lock", ".stripped+0x"]);

        let json = json_with(&job, &["on a lock"]);
        let frames = json["frames"].as_array().unwrap().iter();
        let own = frames.filter(|frame| frame["module"] == stripped.to_str().unwrap());
        let offsets = own.map(|frame| format!("{:#x}", frame["offset"].as_u64().unwrap()));
        let named = Command::new("addr2line").arg("-Cfe").arg(program).args(offsets).output();
        assert!(stdout(named.unwrap()).contains(function), "{json}");
    }
}

#[test]
fn a_binary_that_was_replaced_since_it_started_keeps_its_own_names() {
    let program = compile("replaced", "cc -O2", STUCK_C);
    let job = start(&program, &["lock"]);
    std::fs::remove_file(&program).unwrap();
    std::fs::copy(&*AWKWARD, &program).unwrap();
    report_with(&job, &[], &[": take_ledger\n"]);
}

#[test]
fn stale_return_addresses_are_not_shown_as_frames() {
    let json = json_with(&start(&*AWKWARD, &["stale"]), &["(pause)"]);
    assert_eq!(functions(&json)[1..], ["wait_over_stale_frames"], "{json}");
    assert_eq!(json["partial_stack"], true);
}

#[test]
fn threads_with_one_stack_are_folded_and_the_locks_holder_comes_first() {
    let job = start(&*AWKWARD, &["crowd"]);
    let pool = "also 200 threads \"pool\" (tid ";
    // The readers differ in their descriptors, and have a name that would clear a terminal.
    let readers = "also 3 threads \"\\u{1b}[2Jreader\" (tid ";
    let report =
        report_with(&job, &[], &["held by", pool, readers, "the first is blocked reading"]);
    assert!(report.lines().count() < 30 && !report.contains('\x1b'), "{report}");

    let json = json_with(&job, &["held by", "(clock_nanosleep)"]);
    let holder = &json["threads"][0];
    assert_eq!(functions(holder).last(), Some(&"hold_ledger"), "{json}");
    let summary =
        format!("blocked waiting on a lock held by thread {} ", holder["members"][0]["tid"]);
    assert!(json["summary"].as_str().unwrap().starts_with(&summary), "{json}");
}

#[test]
fn a_process_whose_main_thread_has_exited_is_still_read() {
    let job = start(&*AWKWARD, &["headless"]);
    report_with(&job, &[], &["blocked reading from a pipe", "in \"reader\"", ": read_own_pipe\n"]);
}
