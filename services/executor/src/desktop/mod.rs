//! The desktop of the worker's host: pictures of it, and on X11 its windows, mouse and keyboard.

mod action;
mod capture;
mod control;
mod hands;
mod picture;
mod x11;

use std::sync::Arc;

use tokio::sync::{Mutex, OwnedMutexGuard};
use toolyard_catalog::{Code, Failure, Reply, ToolId, arguments_of};
use toolyard_common::settings::Settings;
use toolyard_proto::v1::ToolCall;

use self::control::Observations;
use self::x11::Session;

pub struct Desktop {
    settings: Arc<Settings>,
    /// Whoever has these has the desktop.
    turn: Arc<Mutex<Observations>>,
}

impl Desktop {
    pub fn start(settings: Arc<Settings>) -> Arc<Self> {
        let desktop = Arc::new(Self { settings, turn: Arc::default() });
        if desktop.settings.display.is_some() && hands::note_of(&desktop.settings).exists() {
            let desktop = desktop.clone();
            // Lets go of what an executor that was killed was holding.
            std::thread::spawn(move || {
                desktop.connect(Code::NoDisplay).map(|session| drop(hands::Hands::take(&session, &desktop.settings)))
            });
        }
        desktop
    }

    pub fn is_there(&self) -> bool {
        self.settings.display.is_some() || capture::programs(&self.settings).next().is_some()
    }

    pub async fn call(self: &Arc<Self>, tool: ToolId, call: &ToolCall) -> Result<Reply, Failure> {
        match tool {
            ToolId::CaptureDisplay => capture::display(self, arguments_of(call)?).await,
            ToolId::CaptureWindow | ToolId::CaptureProgram => capture::window(self, arguments_of(call)?).await,
            _ if !self.settings.host_exec => Err(Failure::new(
                Code::HostExecDisabled,
                "This worker's desktop is not controlled (ENABLE_HOST_EXEC=false).",
            )),
            ToolId::ComputerWindows => control::windows(self, arguments_of(call)?).await,
            _ => control::act(self, call).await,
        }
    }

    async fn take_turn(&self, if_busy: Code) -> Result<OwnedMutexGuard<Observations>, Failure> {
        let turn = tokio::time::timeout(self.settings.capture_queue_timeout, self.turn.clone().lock_owned()).await;
        turn.map_err(|_| Failure::new(if_busy, "Another call has the desktop, so nothing was done. Try again shortly."))
    }

    /// Blocks.
    fn connect(&self, if_absent: Code) -> Result<Session, Failure> {
        let advice = "Start the worker inside the desktop's session, or give it that session's DISPLAY and XAUTHORITY.";
        let absent = |why: String| Failure::new(if_absent, format!("The worker has no X11 display: {why}. {advice}"));
        let display = self.settings.display.as_ref().ok_or_else(|| absent("DISPLAY is not set".to_owned()))?;
        Session::open(display).map_err(|error| absent(format!("{display} cannot be opened ({error})")))
    }
}

/// `None` if it takes longer than `limit`. It then goes on to its end.
async fn off_thread<T: Send + 'static>(
    limit: std::time::Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    tokio::time::timeout(limit, tokio::task::spawn_blocking(work)).await.ok()?.ok()
}
