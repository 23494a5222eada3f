//! One start of the user's llama-server, and requests to it.

use std::ffi::OsString;
use std::fmt;
use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::NamedTempFile;
use understage::unstable::sys::command::group::{End, Group, Member};
use ureq::Agent;

use crate::terminal;

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long a server gets to end, once it is asked to or has dropped a connection.
const END_WAIT: Duration = Duration::from_secs(10);
const LAST_LINES: usize = 12;

/// The server failed, as opposed to this command.
#[derive(Debug)]
pub struct Failure {
    /// Has nothing that the server wrote, so it is safe to share.
    pub summary: String,
    pub last_lines: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the server {}. Its last lines were:\n{}", self.summary, self.last_lines)
    }
}

impl std::error::Error for Failure {}

/// Dropping it kills the server.
pub struct Server {
    group: Group,
    address: SocketAddrV4,
    agent: Agent,
    key: String,
    _key_file: NamedTempFile,
    log: NamedTempFile,
    started: Instant,
    time_limit: Duration,
}

impl Server {
    /// `time_limit` is for all that this start does.
    pub fn start(words: &[OsString], time_limit: Duration) -> Result<Self> {
        let (program, arguments) = words.split_first().context("no program is given")?;
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
            .and_then(|probe| probe.local_addr())
            .context("cannot find a free port")?
            .port();
        let address = SocketAddrV4::new(Ipv4Addr::LOCALHOST, port);
        // llama-server accepts this key beside any of the user's. It is in a file, since `ps` shows arguments.
        let random = RandomState::new();
        let key = format!("{:016x}{:016x}", random.hash_one(0), random.hash_one(1));
        let temporary = || NamedTempFile::new().context("cannot make a temporary file");
        let (mut key_file, log) = (temporary()?, temporary()?);
        writeln!(key_file, "{key}").context("cannot write a temporary file")?;

        let mut command = Command::new(program);
        // These come last, so they win over the user's flags and variables.
        command.args(arguments).args(["--host", &address.ip().to_string(), "--port", &port.to_string()]);
        command.args(["--api-prefix", "", "--ssl-key-file", "", "--api-key-file"]).arg(key_file.path());
        command.stdin(Stdio::null()).stdout(log.as_file().try_clone()?).stderr(log.as_file().try_clone()?);
        let group =
            Group::start(&mut command).with_context(|| format!("cannot run {}", program.display()))?;
        let agent =
            Agent::config_builder().proxy(None).max_redirects(0).max_idle_connections(0).build().into();
        Ok(Self { group, address, agent, key, _key_file: key_file, log, started: Instant::now(), time_limit })
    }

    /// Waits until the model is loaded, and returns the process that has it.
    pub fn wait_until_ready(&self) -> Result<Member> {
        loop {
            if let Some(process) = self.group.listener(self.address)
                && self.send("health", None)?.is_ok()
            {
                return Ok(process);
            }
            self.check_running("loading the model")?;
            thread::sleep(POLL_INTERVAL);
        }
    }

    /// Posts `body`, or gets the path if there is none. `task` says what the request is for.
    pub fn ask<T: DeserializeOwned>(&self, task: &str, path: &str, body: Option<Value>) -> Result<T> {
        // Had the server died, another program could have taken its port.
        let reply = self.group.listener(self.address).map(|_| self.send(path, body)).transpose()?;
        let what = match reply {
            Some(Ok(text)) => match serde_json::from_str(&text) {
                Ok(answer) => return Ok(answer),
                Err(_) => format!("gave an answer of an unknown form to /{path}"),
            },
            Some(Err(ureq::Error::StatusCode(status))) => format!("answered with HTTP status {status}"),
            _ => {
                self.wait_for_end(END_WAIT.min(self.time_left()))?;
                self.check_running(task)?;
                "stopped answering".to_owned()
            }
        };
        Err(self.failure(format!("{what} while {task}")))
    }

    /// The outer error is Ctrl-C.
    fn send(&self, path: &str, body: Option<Value>) -> Result<Result<String, ureq::Error>> {
        let (agent, url) = (self.agent.clone(), format!("http://{}/{path}", self.address));
        let (key, time_left) = (format!("Bearer {}", self.key), self.time_left());
        // On a thread of its own, so that Ctrl-C need not wait for the answer.
        let request = thread::Builder::new().spawn(move || {
            let response = match body {
                Some(body) => {
                    let request =
                        agent.post(url).header("Authorization", key).content_type("application/json");
                    request.config().timeout_global(Some(time_left)).build().send(body.to_string())
                }
                None => {
                    let request = agent.get(url).header("Authorization", key);
                    request.config().timeout_global(Some(time_left)).build().call()
                }
            };
            response?.body_mut().read_to_string()
        })?;
        while !request.is_finished() {
            terminal::check_interrupt()?;
            thread::sleep(POLL_INTERVAL);
        }
        request.join().ok().context("the HTTP client failed")
    }

    /// Lets the server end by itself, so that the launcher writes its statistics.
    pub fn stop(self, process: Member) -> Result<()> {
        process.terminate().context("cannot stop the server")?;
        self.wait_for_end(END_WAIT)
    }

    /// Waits for a program that ends by itself, and returns all that it wrote.
    pub fn output(self) -> Result<String> {
        self.wait_for_end(self.time_left())?;
        Ok(self.log())
    }

    fn wait_for_end(&self, longest: Duration) -> Result<()> {
        let start = Instant::now();
        while self.group.end()?.is_none() && start.elapsed() < longest {
            terminal::check_interrupt()?;
            thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }

    fn time_left(&self) -> Duration {
        self.time_limit.saturating_sub(self.started.elapsed())
    }

    fn check_running(&self, task: &str) -> Result<()> {
        terminal::check_interrupt()?;
        let what = match self.group.end()? {
            Some(End::Signal("SIGKILL")) => "was killed, most likely for lack of memory,".to_owned(),
            Some(End::Signal(name)) => format!("was ended by {name}"),
            Some(End::Status(status)) => format!("ended with status {status}"),
            None if self.time_left().is_zero() => {
                format!("reached the --time-limit of {} s", self.time_limit.as_secs())
            }
            None => return Ok(()),
        };
        Err(self.failure(format!("{what} while {task}")))
    }

    fn failure(&self, summary: String) -> anyhow::Error {
        let log = self.log();
        let lines: Vec<&str> = log.lines().collect();
        Failure { summary, last_lines: lines[lines.len().saturating_sub(LAST_LINES)..].join("\n") }.into()
    }

    fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap_or_default()).into_owned()
    }
}
