//! The caches of the processors that this process may run on, as Linux describes them.

use std::collections::BTreeSet;

/// The most of a last-level cache that counts for each processor. A virtual machine is shown the whole cache of its
/// host, and not the other guests that fill it. Real processors have up to 12 MiB for each core.
const MOST_SHARED_PER_CPU: usize = 16 << 20;

/// Sizes in bytes. Where processors differ, each is the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Caches {
    /// One core's share of the second level.
    pub(crate) per_core: usize,
    pub(crate) last_level: usize,
}

/// A cache that holds data.
struct Cache {
    level: usize,
    size: usize,
    /// The logical processors that share it.
    cpus: BTreeSet<usize>,
}

impl Caches {
    pub(crate) fn of_this_process() -> Self {
        Self::read(&|path| std::fs::read_to_string(path).ok())
    }

    fn read(file: &dyn Fn(&str) -> Option<String>) -> Self {
        let status = file("/proc/self/status").unwrap_or_default();
        let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
        let allowed = allowed.and_then(cpu_list).unwrap_or_else(|| BTreeSet::from([0]));

        let (mut per_core, mut last_level) = (Vec::new(), Vec::new());
        let mut unread = allowed.clone();
        while let Some(cpu) = unread.pop_first() {
            let attribute = |name: &str| file(&format!("/sys/devices/system/cpu/cpu{cpu}/{name}"));
            let caches = outer_caches(&attribute);
            if let Some(second) = caches.iter().find(|cache| cache.level == 2) {
                let siblings = attribute("topology/thread_siblings_list").and_then(|list| cpu_list(&list));
                let cores = second.cpus.len() / siblings.map_or(1, |siblings| siblings.len().max(1));
                per_core.push(second.size / cores.max(1));
                unread.retain(|other| !second.cpus.contains(other));
            }
            if let Some(last) = caches.iter().max_by_key(|cache| cache.level) {
                let own_cpus = last.cpus.intersection(&allowed).count().max(1);
                last_level.push(last.size.min(own_cpus.saturating_mul(MOST_SHARED_PER_CPU)));
            }
        }
        Self {
            per_core: per_core.into_iter().min().unwrap_or(512 << 10).clamp(128 << 10, 4 << 20),
            last_level: last_level.into_iter().min().unwrap_or(32 << 20),
        }
    }
}

/// One processor's caches past the first level. Their indices say nothing of their levels.
fn outer_caches(attribute: &dyn Fn(&str) -> Option<String>) -> Vec<Cache> {
    let field = |index: usize, name: &str| attribute(&format!("cache/index{index}/{name}"));
    let levels = (0..).map_while(|index| Some((index, field(index, "level")?.trim().parse().ok()?)));
    let describe = |(index, level): (usize, usize)| {
        if level < 2 || field(index, "type")?.trim() == "Instruction" {
            return None;
        }
        let kib: usize =
            field(index, "size")?.trim().strip_suffix('K')?.parse().ok().filter(|&kib| kib > 0)?;
        let cpus = field(index, "shared_cpu_list").and_then(|list| cpu_list(&list)).unwrap_or_default();
        Some(Cache { level, size: kib.saturating_mul(1024), cpus })
    };
    levels.filter_map(describe).collect()
}

/// Parses a list such as `0-3,8`.
fn cpu_list(list: &str) -> Option<BTreeSet<usize>> {
    let mut cpus = BTreeSet::new();
    for run in list.trim().split(',') {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        cpus.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    Some(cpus)
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    /// Some processors, how many of them make a core, and each cache's level, type, KiB and count of sharers.
    type Cluster<'a> = (std::ops::Range<usize>, usize, &'a [(usize, &'a str, usize, usize)]);

    /// The two sizes, in KiB.
    fn read(allowed: &str, clusters: &[Cluster]) -> [usize; 2] {
        let mut files = HashMap::new();
        files.insert("/proc/self/status".to_owned(), format!("Name:\ttest\nCpus_allowed_list:\t{allowed}\n"));
        for (cpus, threads, caches) in clusters {
            for cpu in cpus.clone() {
                let mut write = |name: String, text: String| {
                    files.insert(format!("/sys/devices/system/cpu/cpu{cpu}/{name}"), text + "\n")
                };
                let among = |count: usize| format!("{}-{}", cpu - cpu % count, cpu - cpu % count + count - 1);
                write("topology/thread_siblings_list".into(), among(*threads));
                for (index, &(level, kind, kib, sharers)) in caches.iter().enumerate() {
                    write(format!("cache/index{index}/level"), level.to_string());
                    write(format!("cache/index{index}/type"), kind.into());
                    write(format!("cache/index{index}/size"), format!("{kib}K"));
                    write(format!("cache/index{index}/shared_cpu_list"), among(sharers));
                }
            }
        }
        let caches = Caches::read(&|path| files.get(path).cloned());
        [caches.per_core >> 10, caches.last_level >> 10]
    }

    #[test]
    fn efficiency_cores_share_their_second_level() {
        let performance = [(1, "Data", 48, 2), (2, "Unified", 2048, 2), (3, "Unified", 36864, 32)];
        let efficiency = [(1, "Data", 32, 1), (2, "Unified", 2048, 4), (3, "Unified", 36864, 32)];
        let hybrid = [(0..16, 2, &performance[..]), (16..32, 1, &efficiency[..])];
        assert_eq!(read("0-31", &hybrid), [512, 36864]);
        assert_eq!(read("0-7,12", &hybrid), [2048, 36864]);
    }

    #[test]
    fn an_index_is_not_a_level() {
        let split = [
            (2, "Instruction", 4096, 1),
            (2, "Data", 1024, 1),
            (1, "Data", 64, 1),
            (1, "Instruction", 64, 1),
        ];
        assert_eq!(read("0-3", &[(0..4, 1, &split)]), [1024, 1024]);
    }

    #[test]
    fn a_small_guest_does_not_count_on_its_hosts_whole_cache() {
        let guest = [(1, "Data", 48, 2), (2, "Unified", 2048, 2), (3, "Unified", 491_520, 2)];
        assert_eq!(read("0-1", &[(0..2, 2, &guest)]), [2048, 32768]);
    }

    #[test]
    fn a_machine_that_says_nothing_gets_common_sizes() {
        assert_eq!(read("0-3", &[]), [512, 32768]);
    }
}
