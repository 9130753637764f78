use std::net::TcpListener;

use heeler::Secret;
use heeler::export::{Exporter, Server};

use crate::{App, get, quiet_dog};

const OPEN: [&str; 4] = ["/healthz", "/readyz", "/metrics", "/stats"];
const PRIVATE: [&str; 4] = ["/", "/status", "/status?limit=1", "/page.js"];

fn with_token(address: &str) -> App {
    App::with(Server::builder(address).token(Secret::resolve("open:sesame").unwrap()))
}

#[track_caller]
fn expect(app: &App, headers: &str, open: u16, private: u16) {
    assert_eq!(OPEN.map(|path| get(app.port(), path, headers).status), [open; 4], "{headers}");
    assert_eq!(
        PRIVATE.map(|path| get(app.port(), path, headers).status),
        [private; 4],
        "{headers}"
    );
}

#[test]
fn a_bare_port_is_loopback_and_needs_no_token() {
    let app = App::start();
    assert!(app.server.local_addr().ip().is_loopback());
    for host in ["localhost", "LOCALHOST:9100", "127.0.0.1:9100", "[::1]:9100", "10.0.3.7"] {
        expect(&app, &format!("Host: {host}\r\n"), 200, 200);
    }
}

#[test]
fn loopback_refuses_a_name_that_another_site_could_point_at_it() {
    let app = App::start();
    for host in
        ["shop.example", "localhost.example:80", "127.0.0.1.example", "localhost@shop.example", ""]
    {
        expect(&app, &format!("Host: {host}\r\n"), 403, 403);
    }
    let answer = get(app.port(), "/status", "Host: localhost\r\nOrigin: http://shop.example\r\n");
    assert!(!answer.head.contains("access-control"), "{}", answer.head);
    for header in ["cross-origin-resource-policy: same-origin", "frame-ancestors 'none'", "nosniff"]
    {
        assert!(answer.head.contains(header), "{}", answer.head);
    }
}

#[test]
fn another_address_without_a_token_serves_only_probes_and_metrics() {
    let app = App::with(Server::builder("0.0.0.0:0"));
    expect(&app, "Host: shop.example\r\n", 200, 403);
    expect(&app, "Host: localhost\r\nAuthorization: Bearer \r\n", 200, 403);
}

#[test]
fn only_the_whole_token_opens_the_page() {
    for app in [with_token("0.0.0.0:0"), with_token("0")] {
        let offer = |credentials| format!("Host: localhost\r\nAuthorization: {credentials}\r\n");
        expect(&app, "Host: localhost\r\n", 200, 401);
        for wrong in [
            "Bearer open",
            "Bearer open:sesame!",
            "Bearer ",
            "open:sesame",
            "Basic Og==",
            "Basic !",
        ] {
            expect(&app, &offer(wrong), 200, 401);
        }
        // The last is `me:open:sesame`.
        for right in ["Bearer open:sesame", "bearer open:sesame", "Basic bWU6b3BlbjpzZXNhbWU="] {
            expect(&app, &offer(right), 200, 200);
        }
        expect(&app, "Host: proxy.example\r\nAuthorization: Bearer open:sesame\r\n", 200, 200);
        assert!(app.get("/").head.contains("www-authenticate: Basic"));
    }
}

#[test]
fn a_bad_start_names_its_cause() {
    let (dog, taken) = (quiet_dog(), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = taken.local_addr().unwrap().port();
    let error = |address: &str| Server::builder(address).start(&dog).unwrap_err().to_string();
    assert_eq!(
        error(&port.to_string()),
        format!("cannot listen on \"{port}\": port {port} is already in use")
    );
    for address in ["", "70000", ":9100", "localhost", "localhost:http"] {
        assert!(error(address).ends_with("for loopback, or HOST:PORT"), "{}", error(address));
    }
    let server = Server::builder("0").token(Secret::resolve("two\nlines").unwrap());
    let error = server.start(&dog).unwrap_err().to_string();
    assert!(error.contains("the token must be one line") && !error.contains("two"), "{error}");
}

#[tokio::test]
async fn a_server_starts_and_ends_inside_a_runtime_and_frees_its_port() {
    let App { server, dog } = App::start();
    let address = server.local_addr();
    assert_eq!(get(address.port(), "/healthz", "").status, 200);
    drop(server);
    let _again = Server::builder(address.to_string()).start(&dog).unwrap();
    assert_eq!(get(address.port(), "/healthz", "").status, 200);
}

#[test]
fn an_exporter_answers_every_path_without_a_listener() {
    let exporter = Exporter::new(&quiet_dog());
    for path in OPEN.iter().chain(&PRIVATE) {
        assert_eq!(exporter.respond(path).status(), 200, "{path}");
    }
    assert_eq!(exporter.respond("/status").headers()["content-type"], "application/json");
    assert_eq!(exporter.respond("/other").status(), 404);
}
