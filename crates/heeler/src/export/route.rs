//! The paths that are served, and the headers of every answer.

use http::header::{self, HeaderName, HeaderValue};
use http::{Response, StatusCode};

use super::status::{MAX_WATCHES, Selection};

pub(super) const PLAIN_TEXT: &str = "text/plain; charset=utf-8";

/// The page runs its own script and nothing else, and cannot turn a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Route {
    Live,
    Ready,
    Metrics,
    Stats,
    Status(Selection),
    File { content_type: &'static str, text: &'static str },
}

/// A request that gets no answer, and why.
#[derive(Debug)]
pub(super) struct Refusal(pub StatusCode, pub &'static str);

impl Route {
    pub fn parse(path_and_query: &str) -> Result<Self, Refusal> {
        let (path, query) = path_and_query.split_once('?').unwrap_or((path_and_query, ""));
        let file = |content_type, text| Self::File { content_type, text };
        Ok(match path {
            "/healthz" => Self::Live,
            "/readyz" => Self::Ready,
            "/metrics" => Self::Metrics,
            "/stats" => Self::Stats,
            "/status" => Self::Status(parse_selection(query)?),
            "/" => file("text/html; charset=utf-8", include_str!("page/index.html")),
            "/page.css" => file("text/css; charset=utf-8", include_str!("page/page.css")),
            "/page.js" => file("text/javascript; charset=utf-8", include_str!("page/page.js")),
            _ => {
                let paths = "not found; try /, /healthz, /readyz, /metrics, /stats or /status";
                return Err(Refusal(StatusCode::NOT_FOUND, paths));
            }
        })
    }

    pub fn is_probe(&self) -> bool {
        matches!(self, Self::Live | Self::Ready)
    }

    /// Whether it belongs to the page, which shows stacks and output.
    pub fn is_private(&self) -> bool {
        matches!(self, Self::Status(_) | Self::File { .. })
    }
}

fn parse_selection(query: &str) -> Result<Selection, Refusal> {
    let mut selection = Selection { watch: String::new(), limit: MAX_WATCHES };
    for (key, value) in form_urlencoded::parse(query.as_bytes()) {
        match &*key {
            "watch" => selection.watch = value.into_owned(),
            "limit" => {
                let limit = value.parse().ok().filter(|&limit| limit <= MAX_WATCHES);
                let fault = Refusal(StatusCode::BAD_REQUEST, "limit must be from 0 to 10000");
                selection.limit = limit.ok_or(fault)?;
            }
            _ => {}
        }
    }
    Ok(selection)
}

impl Refusal {
    pub fn into_response(self) -> Response<String> {
        let mut response = response(self.0, PLAIN_TEXT, format!("{}\n", self.1));
        let (name, value) = match self.0 {
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, r#"Basic realm="heeler""#),
            StatusCode::METHOD_NOT_ALLOWED => (header::ALLOW, "GET, HEAD"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}

pub(super) fn response(
    status: StatusCode,
    content_type: &'static str,
    body: String,
) -> Response<String> {
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CACHE_CONTROL, "no-store"),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
    ];
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
