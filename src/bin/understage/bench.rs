//! `understage bench`.

#[derive(clap::Args)]
pub struct Arguments {}

pub fn run(_: &Arguments) -> anyhow::Result<()> {
    anyhow::bail!("this build has no bench")
}
