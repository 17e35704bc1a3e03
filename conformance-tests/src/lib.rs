//! The conformance suite that every distlock backend is held to.
