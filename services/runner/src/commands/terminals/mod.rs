//! `devbox_terminal`. Terminals are in the runner's memory, so they last as long as it does.

mod display;
mod keys;
mod look;
mod terminal;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio_util::task::TaskTracker;
use toolyard_catalog::args::{self, TerminalAction};
use toolyard_catalog::{Code, Failure, Reply, arguments_of, command, object};
use toolyard_proto::v1::{RunnerConfig, ToolCall};

use self::display::Display;
use self::terminal::Terminal;
use super::launch::Launcher;
use crate::gate::Attachment;

/// For each person.
const MAX_TERMINALS: usize = 8;
const DEFAULT_SIZE: (u16, u16) = (30, 120);
/// Without a pause after it, Escape would be taken for the start of the next key.
const AFTER_ESCAPE: Duration = Duration::from_millis(100);

pub struct Terminals {
    launcher: Arc<Launcher>,
    work: TaskTracker,
    /// The oldest first.
    all: Mutex<Vec<Arc<Terminal>>>,
}

impl Terminals {
    pub(super) fn new(launcher: Arc<Launcher>, work: TaskTracker) -> Self {
        Self { launcher, work, all: Mutex::default() }
    }

    pub fn running(&self) -> usize {
        self.all.lock().iter().filter(|terminal| !terminal.ended.is_cancelled()).count()
    }

    pub async fn call(&self, call: &ToolCall, attachment: &Attachment) -> Result<Reply, Failure> {
        let (args, owner): (args::Terminal, _) = (arguments_of(call)?, &call.caller().id);
        let types = !args.input.is_empty() || !args.keys.is_empty();
        if types && !matches!(args.action, TerminalAction::Open | TerminalAction::Send) {
            return Err(Failure::invalid("`input` and `keys` go with the action send."));
        }
        if args.action == TerminalAction::Send && !types {
            return Err(Failure::invalid("send needs `input` or `keys`. `command` is only for open."));
        }
        args.keys.iter().try_for_each(|key| keys::encode(key, false).map(drop))?;
        let terminal = match args.action {
            TerminalAction::List => return Ok(self.list(owner)),
            TerminalAction::Open => self.open(owner, &args, &attachment.config).await?,
            _ => self.find(owner, args.terminal_id.as_deref())?,
        };
        *terminal.last_used.lock() = tokio::time::Instant::now();
        let before = (args.action != TerminalAction::Read).then(|| terminal.display.lock().position());
        send(&terminal, &args).await?;
        if args.action == TerminalAction::Close {
            terminal.close().await;
            self.all.lock().retain(|other| other.id != terminal.id);
        }
        let limit = call.may_wait(Duration::from_secs(args.timeout_seconds));
        Ok(look::look(&terminal, &args, before, limit, attachment).await)
    }

    async fn open(&self, owner: &str, args: &args::Terminal, config: &RunnerConfig) -> Result<Arc<Terminal>, Failure> {
        let spec = command::in_terminal(args)?;
        let environment = self.launcher.environment(&spec, config).await;
        let mut all = self.all.lock();
        if all.iter().filter(|terminal| terminal.owner == owner).count() >= MAX_TERMINALS {
            let ended = all.iter().position(|terminal| terminal.owner == owner && terminal.ended.is_cancelled());
            let message = format!("You have {MAX_TERMINALS} terminals open here, the limit. List them, and close one.");
            all.remove(ended.ok_or_else(|| Failure::new(Code::TerminalCapacity, message))?);
        }
        let size = (args.rows.unwrap_or(DEFAULT_SIZE.0), args.cols.unwrap_or(DEFAULT_SIZE.1));
        let (started, pty) = self.launcher.launch_in_terminal(&spec, config, &environment.attended, size)?;
        let command = args.command.as_ref().unwrap_or(&config.shell);
        all.push(Terminal::start(owner, command, Display::new(size.0, size.1), started, pty, &self.work));
        Ok(all[all.len() - 1].clone())
    }

    fn of(&self, owner: &str) -> Vec<Arc<Terminal>> {
        self.all.lock().iter().filter(|terminal| terminal.owner == owner).cloned().collect()
    }

    /// Never a guess: another chat's terminal may be the only one.
    fn find(&self, owner: &str, id: Option<&str>) -> Result<Arc<Terminal>, Failure> {
        let own = self.of(owner);
        own.iter().find(|terminal| Some(terminal.id.as_str()) == id.map(str::trim)).cloned().ok_or_else(|| {
            let ids: Vec<_> = own.iter().map(|terminal| terminal.id.as_str()).collect();
            let advice = match ids.as_slice() {
                [] => "You have none here; one ends when its workspace stops. Open another.".to_owned(),
                ids => format!("Yours here are {}.", ids.join(", ")),
            };
            match id {
                Some(_) => Failure::new(Code::TerminalNotFound, format!("There is no such terminal. {advice}")),
                None => Failure::invalid(format!("`terminal_id` is missing. {advice}")),
            }
        })
    }

    fn list(&self, owner: &str) -> Reply {
        let describe = |terminal: &Arc<Terminal>| {
            let mut facts = look::facts(terminal);
            let opened = toolyard_catalog::timestamp(terminal.opened);
            facts.extend(object! { "command": terminal.command, "opened_at": opened });
            facts
        };
        let terminals: Vec<_> = self.of(owner).iter().map(describe).collect();
        Reply::new(format!("Terminals listed: {}.", terminals.len()), object! { "terminals": terminals })
    }
}

async fn send(terminal: &Terminal, args: &args::Terminal) -> Result<(), Failure> {
    terminal.type_in(&args.input.replace("\r\n", "\r").replace('\n', "\r")).await?;
    for key in &args.keys {
        let sequence = keys::encode(key, terminal.display.lock().screen().application_cursor())?;
        terminal.type_in(&sequence).await?;
        if sequence == keys::ESCAPE {
            tokio::time::sleep(AFTER_ESCAPE).await;
        }
    }
    Ok(())
}
