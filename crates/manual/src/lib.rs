//! Compiles the Rust examples in the README and `docs/`, as a crate that depends on heeler would.

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {$(
        #[cfg(doctest)]
        #[doc = include_str!(concat!("../../../", $path))]
        mod $name {}
    )*};
}

pages! {
    readme: "README.md",
    alerts: "docs/alerts.md",
    diagnosis: "docs/diagnosis.md",
    event_loops: "docs/event-loops.md",
    locks: "docs/locks.md",
    monitoring: "docs/monitoring.md",
    policies: "docs/policies.md",
    pollers: "docs/pollers.md",
    run: "docs/run.md",
    watches: "docs/watches.md",
}
