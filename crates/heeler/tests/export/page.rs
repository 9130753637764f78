use heeler::export::Server;
use heeler::{Cause, Diagnosis, Event, EventKind, Secret};
use serde_json::{Value, json};
use testkit::ms;

use crate::browser::Browser;
use crate::{AWKWARD_NAMES, App, HOUR, MARKUP, patient_dog, stalled};

fn open(app: &App) -> Browser {
    Browser::open(&format!("http://127.0.0.1:{}/", app.port()))
}

#[test]
fn the_page_follows_an_incident_and_shows_hostile_text_as_text() {
    let app = App::start();
    let _watches = AWKWARD_NAMES.map(|name| app.dog.watch_task(name, HOUR).unwrap());
    let mut page = open(&app);
    page.wait_for("h1", "Nothing is stalled");
    let names = page.texts("#watches .name");
    for name in [MARKUP, "订单", r"line\u{a}break\u{0}\u{1b}[2J"] {
        assert!(names.contains(&name.to_owned()), "{name} is not in {names:?}");
    }

    let diagnosis = Diagnosis::new(Cause::Blocked, format!("blocked on {MARKUP}"))
        .with_note("dump", format!("at {MARKUP}"));
    let event = Event::new(EventKind::Failed, MARKUP).with_diagnosis(diagnosis);
    app.dog.emit(event.with_output(format!("printed {MARKUP}")));
    page.wait_for("summary", MARKUP);
    assert_eq!(page.texts("details pre"), [""; 0]);
    page.eval("document.querySelector('summary').click()");

    let watch = stalled(&app.dog, "orders");
    page.wait_for("h1", "1 watch is stalled");
    page.wait_for("summary", "\"orders\" has made no progress");
    assert!(page.texts("#watches tr")[0].starts_with("orders\tstalled"));
    for text in ["Cause: blocked on", "at", "printed"] {
        page.wait_for("details[open]", &format!("{text} {MARKUP}"));
    }
    watch.finish();
    page.wait_for("h1", "Nothing is stalled");

    assert_eq!(page.eval("document.querySelectorAll('img, body script').length"), 0);
    assert_eq!(page.faults, Vec::<Value>::new());
    let origin = format!("http://127.0.0.1:{}/", app.port());
    let is_own = |url: &String| url.starts_with(&origin) || url.starts_with("data:");
    assert!(page.requests.len() > 3 && page.requests.iter().all(is_own), "{:?}", page.requests);
    let markup = "try { document.body.innerHTML = '<b>'; 'taken' } catch { 'refused' }";
    assert_eq!(page.eval(markup), "refused");

    drop(app);
    page.wait_for("h1", "No answer from the process");
}

#[test]
fn ten_thousand_watches_make_a_small_page_that_a_token_opens() {
    let app = App::with(Server::builder("0.0.0.0:0").token(Secret::resolve("sesame").unwrap()));
    let (_crowd, _watch) = (app.crowd(10_000), stalled(&app.dog, "zebra"));
    let mut page = Browser::open(&format!("http://anyone:sesame@127.0.0.1:{}/", app.port()));
    page.wait_for("#watches-note", "The worst 200 of 10,001");
    assert_eq!(page.texts("#watches .name")[..3], ["zebra", "job 0", "job 1"]);
    assert!(page.eval("document.querySelectorAll('*').length").as_u64().unwrap() < 3_000);

    page.eval("document.getElementById('filter').focus()");
    page.call("Input.insertText", json!({ "text": "job 9876" }));
    testkit::wait_until("the filter", || page.texts("#watches .name") == ["job 9876"]);

    let mut background = |scheme: &str| {
        let features = json!([{ "name": "prefers-color-scheme", "value": scheme }]);
        page.call("Emulation.setEmulatedMedia", json!({ "features": features }));
        page.eval("getComputedStyle(document.body).backgroundColor")
    };
    assert_ne!(background("light"), background("dark"));
    assert_eq!(page.faults, Vec::<Value>::new());
}

#[test]
fn one_slow_worker_is_called_uneven_work_and_drawn_so() {
    let dog = patient_dog();
    let app = App { server: Server::builder("0").start(&dog).unwrap(), dog };
    let [mut quick, mut slow] =
        ["worker_0", MARKUP].map(|name| app.dog.watch_loop(name, "workers").unwrap());
    for _ in 0..1_000 {
        quick.before_poll(None);
        quick.after_poll();
    }
    slow.before_poll(None);
    slow.after_poll();
    std::thread::sleep(ms(150));
    slow.before_poll(None);

    let mut page = open(&app);
    page.wait_for("#finding", &format!("Uneven work. {MARKUP} is slow, with turns of up to"));
    assert_eq!(page.texts("#loops .name"), [format!("{MARKUP} slow"), "worker_0".into()]);
    let bars =
        "[...document.querySelectorAll('.histogram.warn div')].filter(bar => bar.offsetHeight)";
    assert_eq!(page.eval(&format!("{bars}.length")), 1);
    assert_eq!(page.faults, Vec::<Value>::new());
}

#[cfg(feature = "tokio")]
#[test]
fn every_measure_of_every_kind_of_loop_is_drawn_and_exported() {
    let dog = patient_dog();
    let app = App { server: Server::builder("0").start(&dog).unwrap(), dog };
    let builder = || tokio::runtime::Builder::new_multi_thread();
    let running = builder().worker_threads(1).build().unwrap();
    let _workers = app.dog.watch_tokio(running.handle()).unwrap();
    let _built = app.dog.build_tokio(builder().worker_threads(1)).unwrap();
    let _own = app.dog.watch_loop("own", "workers").unwrap();

    let mut page = open(&app);
    page.wait_for("#loops .name", "runtime2_worker_0");
    let mut headings = page.texts("#measures th");
    headings.sort();
    assert_eq!(
        headings.join(", "),
        "Busy stretches, Late wake-ups, Long turns, Loop, Mean busy stretch, Mean wait for a core, \
         Turns"
    );
    assert_eq!(page.faults, Vec::<Value>::new());

    let [metrics, stats] = ["/metrics", "/stats"].map(|path| app.get(path).body);
    for each in app.dog.snapshot().loops {
        for (measure, _) in each.histograms {
            let (watch, name) = (&each.name, measure.as_str());
            let metric = name.replace("_us", "_seconds_count");
            assert!(metrics.contains(&format!("heeler_{metric}{{watch=\"{watch}\"}}")), "{metric}");
            assert!(
                stats.contains(&format!("listener_manager.{watch}.dispatcher.{name}:")),
                "{name}"
            );
        }
    }
}
