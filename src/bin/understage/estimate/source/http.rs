//! Requests to the hub and to other servers. Every one has a time limit, and only the hub gets the token.

use std::env;
use std::io::Read;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use understage::unstable::hub_layout;
use ureq::http::{HeaderValue, Response, StatusCode, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use crate::terminal;

const PUBLIC_HUB: &str = "https://huggingface.co";
const PUBLIC_HOSTS: [&str; 3] = ["huggingface.co", "www.huggingface.co", "hf.co"];
const MAX_REDIRECTS: usize = 8;
const RETRIES: u32 = 2;
/// A rate limit that ends sooner than this is waited for.
const MAX_WAIT_SECONDS: u64 = 10;
const DEFAULT_SILENCE_SECONDS: u64 = 10;
const MAX_REQUEST_SECONDS: u64 = 300;

#[derive(Default)]
pub struct Client {
    /// It is made for the first request, so that a local model needs no setting of the network.
    session: OnceLock<Result<Session, String>>,
    fetched_bytes: AtomicU64,
}

struct Session {
    agent: Agent,
    hub: Uri,
    token: Option<String>,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

/// The hub's address, without a last slash.
pub fn endpoint() -> String {
    variable("HF_ENDPOINT").as_deref().unwrap_or(PUBLIC_HUB).trim_end_matches('/').into()
}

/// The path of a URL after the hub's address, if it is on the hub. `HF_ENDPOINT` stands for the public one.
pub fn path_on_hub(url: &Uri) -> Option<&str> {
    match endpoint().parse::<Uri>() {
        Ok(hub) if is_same_origin(&hub, url) => url.path().strip_prefix(hub.path().trim_end_matches('/')),
        _ => PUBLIC_HOSTS.contains(&url.host()?).then(|| url.path()),
    }
}

pub fn parse(url: &str) -> Result<Uri> {
    let url: Uri = url.replace(' ', "%20").parse().context("it is not a valid URL")?;
    ensure!(matches!(url.scheme_str(), Some("http" | "https")), "expected a URL that starts with https://");
    Ok(url)
}

/// A URL for messages. Its password and its query may be secrets.
pub fn shown(url: &Uri) -> String {
    format!("{}{}", shown_origin(url), url.path())
}

fn shown_origin(url: &Uri) -> String {
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    format!("{}://{}{port}", url.scheme_str().unwrap_or_default(), url.host().unwrap_or_default())
}

fn is_https(url: &Uri) -> bool {
    url.scheme_str() == Some("https")
}

fn is_same_origin(one: &Uri, other: &Uri) -> bool {
    let origin = |url: &Uri| {
        let port = url.port_u16().unwrap_or(if is_https(url) { 443 } else { 80 });
        (is_https(url), url.host().map(str::to_lowercase), port)
    };
    origin(one) == origin(other)
}

/// Where a link in the answer from `base` leads.
pub fn follow(base: &Uri, link: &str) -> Result<Uri> {
    let scheme = base.scheme_str().unwrap_or_default();
    let origin = format!("{scheme}://{}", base.authority().map_or("", |authority| authority.as_str()));
    let has_scheme = link.split(['/', '?']).next().is_some_and(|start| start.ends_with(':'));
    let target = match link {
        _ if has_scheme => link.to_owned(),
        _ if link.starts_with("//") => format!("{scheme}:{link}"),
        _ if link.starts_with('/') => format!("{origin}{link}"),
        _ if link.starts_with('?') => format!("{origin}{}{link}", base.path()),
        _ => format!("{origin}{}/{link}", base.path().rsplit_once('/').unwrap_or_default().0),
    };
    let target = parse(&target).with_context(|| format!("{} gave a bad link", shown_origin(base)))?;
    ensure!(is_https(&target) || !is_https(base), "{} gave a link that is not encrypted", shown_origin(base));
    Ok(target)
}

pub fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

impl Client {
    /// The successful answer, after any redirects and retries, and the URL that gave it. `range` is a first and a last byte.
    pub fn get(&self, url: &Uri, range: Option<(u64, u64)>) -> Result<(Response<Body>, Uri)> {
        let session = self.session.get_or_init(|| Session::new().map_err(|error| format!("{error:#}")));
        let session = session.as_ref().map_err(|error| anyhow!("{error}"))?;
        let mut url = url.clone();
        for redirects in 0..=MAX_REDIRECTS {
            let token = session.token.as_deref().filter(|_| redirects == 0 && session.is_hub(&url));
            let response = session.call(&url, range, token)?;
            match header(&response, "location").filter(|_| response.status().is_redirection()) {
                Some(location) => url = follow(&url, location)?,
                None if response.status().is_success() => return Ok((response, url)),
                None => bail!(session.hide_token(session.explain(&url, &response, redirects > 0))),
            }
        }
        bail!("{} redirects more than {MAX_REDIRECTS} times", shown_origin(&url))
    }

    /// All of a body that has at most `limit` bytes.
    pub fn read(&self, response: Response<Body>, limit: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        response
            .into_body()
            .into_reader()
            .take(limit + 1)
            .read_to_end(&mut bytes)
            .context("the answer broke off")?;
        self.count(bytes.len());
        ensure!(bytes.len() as u64 <= limit, "the answer has more than {limit} bytes");
        Ok(bytes)
    }

    pub fn count(&self, bytes: usize) {
        self.fetched_bytes.fetch_add(bytes as u64, Ordering::Relaxed);
    }

    pub fn fetched_bytes(&self) -> u64 {
        self.fetched_bytes.load(Ordering::Relaxed)
    }
}

impl Session {
    fn new() -> Result<Self> {
        if let Some(name) = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| is_on(name)) {
            bail!("it is not on this machine, and {name} forbids asking for it");
        }
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse().ok());
        let seconds = seconds.filter(|&seconds| seconds > 0).unwrap_or(DEFAULT_SILENCE_SECONDS);
        let silence = Some(Duration::from_secs(seconds.min(MAX_REQUEST_SECONDS)));
        #[allow(
            deprecated,
            reason = "it lacks only post-quantum key exchange, and the alternative is a large C build"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls =
            TlsConfig::builder().unversioned_rustls_crypto_provider(provider).root_certs(trusted_roots());
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("understage/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .max_idle_connections(64)
            .max_idle_connections_per_host(32)
            .timeout_connect(silence)
            .timeout_per_read(silence)
            .timeout_global(Some(Duration::from_secs(MAX_REQUEST_SECONDS)));
        let hub = parse(&endpoint()).context("HF_ENDPOINT")?;
        Ok(Self { agent: config.build().into(), hub, token: token()? })
    }

    fn is_hub(&self, url: &Uri) -> bool {
        is_same_origin(&self.hub, url)
    }

    /// One request, which is repeated if the server is busy for a moment.
    fn call(&self, url: &Uri, range: Option<(u64, u64)>, token: Option<&str>) -> Result<Response<Body>> {
        let mut retries = 0;
        loop {
            terminal::check_interrupt()?;
            let mut request = self.agent.get(url).header("accept-encoding", "identity");
            if let Some((first, last)) = range {
                request = request.header("range", format!("bytes={first}-{last}"));
            }
            if let Some(token) = token {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            let proxy = proxy_for(url)?;
            let way = proxy
                .as_ref()
                .map(|proxy| format!(" through the proxy {}", proxy.host()))
                .unwrap_or_default();
            let response = request.config().proxy(proxy).build().call().map_err(|cause| {
                anyhow!(self.hide_token(format!("cannot reach {}{way}: {cause}", shown_origin(url))))
            })?;
            let is_passing = matches!(response.status().as_u16(), 429 | 500 | 502..=504);
            let seconds = seconds_to_wait(&response).unwrap_or(1);
            if !is_passing || retries == RETRIES || seconds > MAX_WAIT_SECONDS {
                return Ok(response);
            }
            retries += 1;
            std::thread::sleep(Duration::from_secs(seconds));
        }
    }

    /// The cause of a refusal, and what to do about it.
    fn explain(&self, url: &Uri, response: &Response<Body>, was_redirected: bool) -> String {
        let status = response.status();
        let message = header(response, "x-error-message").unwrap_or_default();
        let has_token = self.token.is_some();
        let about_token = if has_token {
            "check that your token's account may read it"
        } else {
            "give a token that may read it, in HF_TOKEN or by `hf auth login`"
        };
        let is_hub = self.is_hub(url);
        let is_denied = matches!(status.as_u16(), 401 | 403);
        match header(response, "x-error-code").filter(|_| is_hub) {
            _ if status == StatusCode::TOO_MANY_REQUESTS => {
                let when = seconds_to_wait(response)
                    .map_or("later".into(), |seconds| format!("in {seconds} seconds"));
                let hint = if is_hub && !has_token { ", or set HF_TOKEN for a higher limit" } else { "" };
                format!("the rate limit of {} has been reached; try again {when}{hint}", shown_origin(url))
            }
            _ if is_hub && is_denied && has_token && was_redirected => {
                format!("it has moved to {}, and a token follows no redirect; give its new name", shown(url))
            }
            Some("GatedRepo") => format!("it is gated: accept its terms on its page, and {about_token}"),
            Some("RevisionNotFound") => "the hub has no such branch or revision of it".into(),
            Some("EntryNotFound") => format!("{} was not found", shown(url)),
            _ if is_hub && is_denied && message.starts_with("Invalid credentials") => {
                "the hub refused your token; renew HF_TOKEN, or run `hf auth login` again".into()
            }
            // The hub does not tell a stranger which private models exist.
            code if is_hub && (code == Some("RepoNotFound") || status == StatusCode::UNAUTHORIZED) => {
                format!("it was not found on the hub; if it is private, {about_token}")
            }
            _ if message.is_empty() => format!("{} answered {status}", shown(url)),
            _ => format!("{} answered {status}: {message}", shown(url)),
        }
    }

    /// A server may quote the request.
    fn hide_token(&self, message: String) -> String {
        self.token.as_ref().map(|token| message.replace(token, "[token]")).unwrap_or(message)
    }
}

/// As curl and Python choose it. The client's own choice takes no account of the URL's scheme.
fn proxy_for(url: &Uri) -> Result<Option<Proxy>> {
    let own = if is_https(url) { ["https_proxy", "HTTPS_PROXY"] } else { ["http_proxy", "HTTP_PROXY"] };
    let is_exempt = Proxy::try_from_env().is_some_and(|proxy| proxy.is_no_proxy(url));
    let mut names = own.into_iter().chain(["all_proxy", "ALL_PROXY"]).filter(|_| !is_exempt);
    let chosen = names.find_map(|name| Some((name, variable(name)?)));
    // Its address may hold a password.
    chosen
        .map(|(name, value)| Proxy::new(&value).ok().with_context(|| format!("{name} is no proxy's URL")))
        .transpose()
}

/// The hub's header is like `RateLimit: "api";r=0;t=55`: no requests remain, for 55 seconds.
fn seconds_to_wait(response: &Response<Body>) -> Option<u64> {
    let fields = || header(response, "ratelimit").unwrap_or_default().split(';').map(str::trim);
    let reset =
        fields().find_map(|field| field.strip_prefix("t=")).filter(|_| fields().any(|field| field == "r=0"));
    reset.or_else(|| header(response, "retry-after"))?.parse().ok()
}

fn token() -> Result<Option<String>> {
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return Ok(None);
    }
    let stored = || {
        const MAX_BYTES: u64 = 1 << 16;
        let mut token = String::new();
        let file = hub_layout::token_file().filter(|file| file.is_file())?;
        std::fs::File::open(file).ok()?.take(MAX_BYTES).read_to_string(&mut token).ok()?;
        Some(token.trim().to_owned()).filter(|token| !token.is_empty())
    };
    let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(stored);
    let is_valid =
        token.as_ref().is_none_or(|token| token.is_ascii() && HeaderValue::from_str(token).is_ok());
    ensure!(is_valid, "the token in HF_TOKEN, or else in its file, has characters that no token has");
    Ok(token)
}

/// The system's authorities, or those of `SSL_CERT_FILE` and `SSL_CERT_DIR`, with any bundle that is named for Python
/// or curl. A system that has none gets Mozilla's.
fn trusted_roots() -> RootCerts {
    let mut found = rustls_native_certs::load_native_certs().certs;
    for bundle in ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"].into_iter().filter_map(variable) {
        found.extend(rustls_native_certs::load_certs_from_paths(Some(bundle.as_ref()), None).certs);
    }
    let roots: Vec<_> = found.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
    if roots.is_empty() { RootCerts::WebPki } else { RootCerts::new_with_certs(&roots) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_are_resolved_against_their_page_and_never_lose_encryption() {
        let base = parse("https://hub.test:8443/a/b?old").unwrap();
        for (link, target) in [
            ("https://cdn.test/x?to=https://y", "https://cdn.test/x?to=https://y"),
            ("//cdn.test/x", "https://cdn.test/x"),
            ("/x?to=https://y", "https://hub.test:8443/x?to=https://y"),
            ("?cursor=2", "https://hub.test:8443/a/b?cursor=2"),
            ("c", "https://hub.test:8443/a/c"),
        ] {
            assert_eq!(follow(&base, link).unwrap(), target);
        }
        assert!(follow(&base, "http://hub.test:8443/x").is_err());
        assert!(follow(&base, "file:///x").is_err());
    }

    #[test]
    fn an_origin_is_a_scheme_a_host_and_a_port() {
        let is_hub = |url| is_same_origin(&parse("https://hub.test").unwrap(), &parse(url).unwrap());
        assert!(is_hub("https://HUB.test:443/x"));
        for other in [
            "http://hub.test:443",
            "https://hub.test:444",
            "https://hub.test.cdn.test",
            "https://hub.test@cdn.test",
        ] {
            assert!(!is_hub(other), "{other}");
        }
    }
}
