//! The name that ranks meet under: the one that they give, within their user and their job.

use std::env;

use opwright_core::Result;
use rustix::net::SocketAddrUnix;
use rustix::process::geteuid;

use crate::transport::{fingerprint, unable};

/// Names the job in place of its launcher.
const OWN_VARIABLE: &str = "OPWRIGHT_JOB";

/// What launchers set alike for all ranks of a job on one machine, and differently for other jobs.
const LAUNCHER_VARIABLES: [&str; 11] = [
    // torchrun's id is "none" unless it was given one, so its port counts too.
    "TORCHELASTIC_RUN_ID",
    "MASTER_PORT",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    // Open MPI, and the launchers of other MPI libraries.
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
    "PMI_JOBID",
    "PMI_KVSNAME",
    "PALS_APID",
    "PBS_JOBID",
    "LSB_JOBID",
];

pub(super) struct Name<'a> {
    pub(super) given: &'a str,
    /// The variables that identify the job, with their values. Empty if there are none.
    pub(super) job: String,
}

impl<'a> Name<'a> {
    pub(super) fn new(given: &'a str) -> Self {
        let setting = |variable: &str| {
            let value = env::var_os(variable).filter(|value| !value.is_empty())?;
            Some(format!("{variable}={}", value.display()))
        };
        let launcher = || Vec::from_iter(LAUNCHER_VARIABLES.into_iter().filter_map(setting)).join(" ");
        Self { given, job: setting(OWN_VARIABLE).unwrap_or_else(launcher) }
    }

    /// The address of one of a rank's sockets. It is in the abstract namespace, so it is no file, and goes
    /// with its process.
    pub(super) fn address(&self, rank: usize, purpose: &str) -> Result<SocketAddrUnix> {
        let name = fingerprint(format!("{}\0{}", self.job, self.given).as_bytes());
        let text = format!("opwright/2/{}/{name:016x}/{rank}/{purpose}", geteuid().as_raw());
        SocketAddrUnix::new_abstract_name(text.as_bytes()).map_err(|error| unable("name a socket", error))
    }
}
