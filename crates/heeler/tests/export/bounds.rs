use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};

use testkit::{ms, wait_until};

use crate::{App, HOUR, receive, send};

fn is_open(stream: &TcpStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    stream.peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

#[test]
fn malformed_and_oversized_requests_are_refused() {
    let app = App::start();
    let long = "x".repeat(40_000);
    for (request, status) in [
        ("\x16\x03\x01\x02\x00\x01".to_owned(), 400),
        ("GET /healthz HTTP/9\r\n\r\n".into(), 400),
        ("GET /healthz HTTP/1.1\r\nno colon\r\n\r\n".into(), 400),
        ("GET /status?limit=-1 HTTP/1.1\r\n\r\n".into(), 400),
        ("GET /status?limit=10001 HTTP/1.1\r\n\r\n".into(), 400),
        ("GET /../status HTTP/1.1\r\n\r\n".into(), 404),
        ("POST /healthz HTTP/1.1\r\n\r\n".into(), 405),
        ("GET /healthz HTTP/1.1\r\nContent-Length: 9000000000\r\n\r\n".into(), 413),
        ("GET /healthz HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n".into(), 413),
        (format!("GET /healthz HTTP/1.1\r\n{}\r\n", "A: b\r\n".repeat(200)), 431),
        (format!("GET /healthz HTTP/1.1\r\nA: {long}"), 431),
        (format!("GET /{long}"), 431),
    ] {
        let answer = receive(send(app.port(), request.as_bytes()));
        assert_eq!(answer.status, status, "{:?}", &request[..request.len().min(60)]);
    }
    assert_eq!(app.get("/healthz").status, 200);
}

#[test]
fn plain_clients_are_served() {
    let app = App::start();
    let stream = send(app.port(), b"GET /healthz?verbose HTTP/1.0\r\n\r\n");
    stream.shutdown(Shutdown::Write).unwrap();
    assert_eq!(receive(stream).body, "ok\n");
    let answer = receive(send(app.port(), b"HEAD /metrics HTTP/1.1\r\n\r\n"));
    assert_eq!((answer.status, answer.body.as_str()), (200, ""));
}

#[test]
fn a_client_that_drips_or_says_nothing_is_cut_off() {
    let app = App::start();
    let silent = send(app.port(), b"");
    let mut dripping = send(app.port(), b"GET /healthz HTTP/1.1\r\nA: ");
    wait_until("the server to hang up", || {
        std::thread::sleep(ms(50));
        dripping.write_all(b"x").is_err()
    });
    assert_eq!(receive(silent).status, 0);
}

#[test]
fn idle_connections_give_way_to_a_probe() {
    let app = App::start();
    let idle: Vec<_> = (0..400).map(|_| send(app.port(), b"GET /metr")).collect();
    assert_eq!(app.get("/healthz").status, 200);
    // The newest are still there, so the probe did not wait for their time to run out.
    assert!(is_open(&idle[399]));
    wait_until("the oldest to be closed", || !is_open(&idle[0]));
    assert!(idle.iter().filter(|stream| is_open(stream)).count() <= 128);
}

#[test]
fn a_probe_overtakes_waiting_scrapes() {
    let app = App::start();
    let _watches = app.crowd(10_000);
    let scrape =
        |limit| send(app.port(), format!("GET /status?limit={limit} HTTP/1.1\r\n\r\n").as_bytes());
    let scrapes: Vec<_> = (9_900..10_000).map(scrape).collect();
    assert_eq!(app.get("/healthz").status, 200);
    assert!(is_open(&scrapes[99]), "the last scrape was answered before the probe");
}

#[test]
fn answers_that_nobody_reads_do_not_pile_up() {
    let app = App::start();
    let name = "x".repeat(1_000);
    let _watches: Vec<_> = (0..10_000).map(|_| app.dog.watch_task(&name, HOUR).unwrap()).collect();
    let unread = [(); 4].map(|()| {
        let mut stream = send(app.port(), b"GET /status HTTP/1.1\r\n\r\n");
        stream.read_exact(&mut [0]).unwrap();
        stream
    });
    assert_eq!(app.get("/healthz").status, 200);
    let [oldest, .., newest] = unread.map(|stream| receive(stream).body.ends_with("]}\n"));
    assert!(!oldest && newest, "complete: the oldest {oldest}, the newest {newest}");
}
