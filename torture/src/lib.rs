//! Contends for locks while processes, links and servers fail, and checks the history.
