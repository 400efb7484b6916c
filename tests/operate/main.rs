//! Running shuntly: configs, reloads, discovery, stopping, and the files that deploy it.

#[path = "../support/mod.rs"]
mod support;

mod absent;
mod commands;
mod demo;
mod deploy;
mod descriptors;
mod discovery;
mod disk;
mod layers;
mod load;
mod manual;
mod names;
mod reload;
mod rig;
mod scripts;
mod stopping;
mod tutorial;
