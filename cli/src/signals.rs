//! Catching signals.

use std::future::poll_fn;
use std::io;
use std::task::Poll;

use nix::libc;
use nix::sys::signal::Signal::{self, SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use tokio::signal::unix;

/// The signals that people send, and that would end this process.
pub(crate) const ENDING: &[Signal] = &[SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];

pub(crate) struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    pub(crate) fn catch(signals: &[Signal]) -> io::Result<Self> {
        let mut caught = Self(Vec::new());
        caught.catch_too(signals)?;
        Ok(caught)
    }

    /// A signal that is ignored, as under `nohup`, stays so, here and in the job.
    pub(crate) fn catch_too(&mut self, signals: &[Signal]) -> io::Result<()> {
        for &signal in signals.iter().filter(|&&signal| !is_ignored(signal)) {
            self.0.push((signal, unix::signal((signal as i32).into())?));
        }
        Ok(())
    }

    pub(crate) async fn next(&mut self) -> Signal {
        poll_fn(|cx| {
            let mut streams = self.0.iter_mut();
            let arrived = streams
                .find_map(|(signal, stream)| stream.poll_recv(cx).is_ready().then_some(*signal));
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

#[allow(unsafe_code)]
fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Calls `send` while `signal` has its default effect on this process.
#[allow(unsafe_code)]
pub(crate) fn uncaught(signal: Signal, send: impl FnOnce()) {
    use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, sigaction};

    let default = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
    // SAFETY: this installs the default action, and then the very one that was there before.
    let before = unsafe { sigaction(signal, &default) };
    send();
    if let Ok(before) = before {
        _ = unsafe { sigaction(signal, &before) };
    }
}
