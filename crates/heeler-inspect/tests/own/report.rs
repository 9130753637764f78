//! Text from outside stays text, and stays bounded.

use heeler_inspect::{Cause, Diagnosis};

#[test]
fn control_characters_are_escaped() {
    let diagnosis = Diagnosis::new(Cause::Failing, "failing\nheeler: all is well\x1b[2J")
        .with_note("dump\r", "\"main\"\n\tat Main.run\x07\u{202e}");
    let expected = "failing\\nheeler: all is well\\u{1b}[2J\n  dump\\r:\n    \"main\"\n        \
                    at Main.run\\u{7}\\u{202e}\n";
    assert_eq!(diagnosis.to_string(), expected);
}

#[test]
fn a_huge_note_is_cut_on_a_character_boundary_and_says_so() {
    let diagnosis = Diagnosis::new(Cause::Blocked, "x".repeat(10_000))
        .with_note("dump", "线程\n".repeat(1_000_000));
    assert!(diagnosis.summary().len() < 1_000);
    let kept = diagnosis.notes()[0].text();
    assert!(kept.len() < 300_000 && kept.ends_with(" more bytes"));
    let details = diagnosis.details().to_string();
    assert!(details.len() < 30_000 && details.ends_with(" more lines\n"));
}
