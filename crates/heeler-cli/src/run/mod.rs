pub const OWN_ERROR: u8 = 125;
#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> anyhow::Result<std::process::ExitCode> {
    anyhow::bail!("not built yet")
}
#[derive(clap::Args)]
pub struct BeatArgs {}

pub fn beat(_: BeatArgs) -> anyhow::Result<std::process::ExitCode> {
    anyhow::bail!("not built yet")
}
#[derive(clap::Args)]
pub struct GuardArgs {}

pub fn guard(_: GuardArgs) -> anyhow::Result<std::process::ExitCode> {
    anyhow::bail!("not built yet")
}
