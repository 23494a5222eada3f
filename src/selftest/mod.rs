//! Plays a host engine against the oracle.
