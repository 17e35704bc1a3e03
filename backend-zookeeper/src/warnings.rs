//! Set-ups in which a held lock could be lost.

use crate::context::Context;

pub(crate) async fn warnings(context: &Context) -> Vec<String> {
    let several_addresses = context.options.servers.are_several().await;
    let warning = match (context.pool.bounds.ensemble, several_addresses) {
        (true, false) => {
            "The URL names one address for an ensemble: unless it leads to every server, \
             held locks are lost when that one fails."
        }
        (false, true) => {
            "The URL names several servers, but one of them runs standalone: \
             servers that are not one ensemble can each grant the same lock."
        }
        _ => return Vec::new(),
    };
    vec![warning.to_owned()]
}
