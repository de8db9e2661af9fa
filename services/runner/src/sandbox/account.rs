//! The sandbox's user. The files are read directly, because a static program has no name service.

use std::fs;
use std::io::Write;

use anyhow::{Context, Result};

use crate::sys;

const USERS: &str = "/etc/passwd";
const GROUPS: &str = "/etc/group";

pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

impl Account {
    /// An id that the image does not know is given a name, without which git, ssh and psql refuse to work.
    pub fn find_or_add(wanted: &str, home: &str) -> Result<Self> {
        let [users, groups] = [USERS, GROUPS].map(|file| fs::read_to_string(file).unwrap_or_default());
        let (uid, gid) = if wanted.starts_with('/') {
            sys::owner_of(wanted.as_ref()).map(|(uid, gid)| (uid, Some(gid)))?
        } else {
            let (user, group) = wanted.split_once(':').map_or((wanted, None), |(user, group)| (user, Some(group)));
            (id_of(&users, user)?, group.map(|group| id_of(&groups, group)).transpose()?)
        };
        let known = rows(&users).find(|row| row[2] == uid.to_string());
        let gid = gid.or_else(|| known.as_ref()?[3].parse().ok()).unwrap_or(uid);
        let name = match &known {
            Some(row) => row[0].to_owned(),
            None if uid == 0 => "root".to_owned(),
            None if rows(&users).chain(rows(&groups)).any(|row| row[0] == "dev") => format!("dev{uid}"),
            None => "dev".to_owned(),
        };
        if known.is_none() {
            append(USERS, &users, &format!("{name}:x:{uid}:{gid}::{home}:/bin/sh"));
        }
        if !rows(&groups).any(|row| row[2] == gid.to_string()) {
            append(GROUPS, &groups, &format!("{name}:x:{gid}:"));
        }
        let memberships = rows(&groups).filter(|row| row[3].split(',').any(|member| member == name));
        let groups = memberships.filter_map(|row| row[2].parse().ok()).collect();
        Ok(Self { name, uid, gid, groups, home: home.to_owned() })
    }
}

fn rows(file: &str) -> impl Iterator<Item = Vec<&str>> {
    file.lines().map(|line| line.split(':').collect::<Vec<_>>()).filter(|row| row.len() >= 4)
}

fn id_of(file: &str, name: &str) -> Result<u32> {
    let listed = || rows(file).find(|row| row[0] == name)?[2].parse().ok();
    let id = name.parse().ok().or_else(listed).or((name == "root").then_some(0));
    id.with_context(|| format!("the image has no user or group {name:?}; give the profile's `user` as a number"))
}

/// A read-only image goes without.
fn append(path: &str, text: &str, row: &str) {
    let gap = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
    let _ = fs::File::options().create(true).append(true).open(path).and_then(|mut file| writeln!(file, "{gap}{row}"));
    // Where the image has no such file, Podman makes one that only root can read.
    let _ = sys::set_mode(path.as_ref(), 0o644);
}
