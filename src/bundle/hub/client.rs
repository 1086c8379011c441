//! The two requests that the hub answers: what a file is, and its bytes.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::environment;
use super::failure::Failure;
use crate::bundle::cache;

/// What is escaped in one part of an address's path.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED.remove(b'/');
const MOST_REDIRECTS: usize = 10;
/// The waits before the second and the third try of a request whose failure is transient.
pub const RETRY_DELAYS: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(1)];

/// What the hub says about one file.
pub struct RemoteFile {
    url: String,
    pub commit: String,
    /// The file's hash, which is also its name in the cache.
    pub etag: String,
    pub size: Option<u64>,
}

/// A file's bytes, from `offset` on.
pub struct Stream {
    pub offset: u64,
    pub bytes: Box<dyn Read>,
}

#[derive(Clone)]
pub struct Client {
    agent: Agent,
    endpoint: String,
    id: String,
    token: Option<String>,
    timeout: Duration,
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// A header's value as a name in the cache. One that could be a path is replaced by its hash.
fn as_file_name(value: &str) -> String {
    let value = value.trim_start_matches("W/").trim_matches('"');
    let is_plain =
        (1..=128).contains(&value.len()) && value.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '-');
    if is_plain { value.into() } else { cache::key(&[value.as_bytes()]) }
}

impl Client {
    pub fn new(id: &str) -> Self {
        let timeout = environment::timeout();
        // The other provider adds post-quantum key exchange, and a C library that takes 40 s to build.
        #[allow(deprecated)]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(provider));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("fewstep/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(timeout))
            .timeout_connect(Some(timeout))
            .timeout_per_read(Some(timeout))
            .timeout_per_write(Some(timeout));
        Self {
            agent: config.build().new_agent(),
            endpoint: environment::endpoint(),
            id: id.into(),
            token: environment::token(),
            timeout,
        }
    }

    /// The token goes to the hub alone, not to the hosts that it redirects to.
    fn send(&self, url: &str, mut request: RequestBuilder<WithoutBody>) -> Result<Response<Body>, Failure> {
        if let Some(token) = self.token.as_ref().filter(|_| origin(url) == origin(&self.endpoint)) {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        // A compressed reply would have another length and another tag.
        request.header("Accept-Encoding", "identity").call().map_err(|error| self.failure(error))
    }

    pub fn failure(&self, error: impl Into<ureq::Error>) -> Failure {
        match error.into() {
            ureq::Error::Timeout(_) => Failure::Timeout(self.timeout),
            ureq::Error::Io(error) => Failure::Network(error.to_string()),
            other => Failure::Network(other.to_string()),
        }
    }

    /// `None` if the repository has no such file at that revision.
    pub fn describe(&self, revision: &str, file: &str) -> Result<Option<RemoteFile>, Failure> {
        let revision = utf8_percent_encode(revision, ESCAPED);
        let file = utf8_percent_encode(file, ESCAPED_IN_PATH);
        let url = format!("{}/{}/resolve/{revision}/{file}", self.endpoint, self.id);
        for delay in RETRY_DELAYS {
            match self.head(&url) {
                Err(failure) if failure.is_transient() => std::thread::sleep(delay),
                answer => return answer,
            }
        }
        self.head(&url)
    }

    /// A large file's hash and size are in the hub's redirect to where it is stored, so redirects are followed here.
    fn head(&self, url: &str) -> Result<Option<RemoteFile>, Failure> {
        let mut location = url.to_owned();
        let mut commit = None;
        let mut etag = None;
        for _ in 0..MOST_REDIRECTS {
            let response = self.send(&location, self.agent.head(&location).config().max_redirects(0).build())?;
            let status = response.status();
            match (status.as_u16(), header(&response, "x-error-code")) {
                (401 | 403, _) | (404, Some("RepoNotFound")) => return Err(Failure::NoSuchModel),
                (404, Some("RevisionNotFound")) => return Err(Failure::NoSuchRevision),
                (404, _) => return Ok(None),
                (code @ 400.., _) => return Err(Failure::Status(code)),
                _ => {}
            }
            commit = commit.or(header(&response, "x-repo-commit").map(as_file_name));
            etag = etag.or(header(&response, "x-linked-etag").map(as_file_name));
            let linked_size = header(&response, "x-linked-size");
            if status.is_redirection() && linked_size.is_none() {
                let next = header(&response, "location").ok_or(Failure::NotAHub)?;
                location =
                    if next.starts_with('/') { origin(&location).unwrap_or_default() + next } else { next.into() };
                continue;
            }
            return Ok(Some(RemoteFile {
                url: url.into(),
                commit: commit.ok_or(Failure::NotAHub)?,
                etag: etag.or(header(&response, "etag").map(as_file_name)).ok_or(Failure::NotAHub)?,
                size: linked_size.or(header(&response, "content-length")).and_then(|size| size.parse().ok()),
            }));
        }
        Err(Failure::NotAHub)
    }

    /// Asks for the file from `offset` on. A server may send all of it instead.
    pub fn open(&self, file: &RemoteFile, offset: u64) -> Result<Stream, Failure> {
        let mut request = self.agent.get(&file.url);
        if offset > 0 {
            request = request.header("Range", format!("bytes={offset}-"));
        }
        let response = self.send(&file.url, request)?;
        let continues =
            header(&response, "content-range").is_some_and(|range| range.starts_with(&format!("bytes {offset}-")));
        let offset = match response.status().as_u16() {
            200 => 0,
            206 if continues => offset,
            // The partial file is already as long as the whole, or the server has sent another part.
            206 | 416 => return Err(Failure::WrongBytes),
            code => return Err(Failure::Status(code)),
        };
        Ok(Stream { offset, bytes: Box::new(response.into_body().into_reader()) })
    }
}

/// A URL's scheme, host and port.
fn origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    Some(format!("{}://{}", uri.scheme()?, uri.authority()?))
}
