//! Reads what `collect.sh` printed. Any of it may be a lie, which can only ever be about the branch's own files.

use std::collections::HashMap;
use std::io::{self, BufRead, Read, Write};

use super::split_once;

const MAX_CHANGES: usize = 200_000;
const MAX_PATH_BYTES: u64 = 4096;
const LINK: &str = "120000";

pub struct Rules {
    /// The name of the file that stands for a nested repository, and the content of one that is too large.
    pub mark: String,
    pub max_file: u64,
    pub submodules: Vec<Vec<u8>>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Changes {
    pub deleted: Vec<Vec<u8>>,
    /// Each with its mode, and its content's mark in the import.
    pub written: Vec<(Vec<u8>, &'static str, usize)>,
    pub links_out: Vec<Vec<u8>>,
    pub nested: Vec<Vec<u8>>,
    // The rest are left out.
    pub too_large: Vec<Vec<u8>>,
    pub in_submodules: Vec<Vec<u8>>,
    pub past_the_total: Vec<Vec<u8>>,
}

enum Content {
    /// With its bytes, if it is short enough for a link.
    Imported(usize, Option<Vec<u8>>),
    TooLarge,
}

/// Writes the contents to `import` for `git fast-import`. Contents that the input ends before are past the total.
pub fn read(mut input: impl BufRead, import: &mut impl Write, rules: &Rules) -> io::Result<Changes> {
    let mut listed = Vec::new();
    loop {
        let about = String::from_utf8_lossy(&field(&mut input, 0)?.ok_or_else(malformed)?).into_owned();
        if about.is_empty() {
            break;
        }
        let [_, mode, _, label, _] = about.split(' ').collect::<Vec<_>>()[..] else { return Err(malformed()) };
        let mode = ["000000", "100644", "100755", LINK].into_iter().find(|known| *known == mode);
        let path = field(&mut input, 0)?.ok_or_else(malformed)?;
        listed.extend(mode.map(|mode| (path, mode, label.chars().take(64).collect::<String>())));
        if listed.len() > MAX_CHANGES {
            return Err(io::Error::other(format!("more than {MAX_CHANGES} files have changed")));
        }
    }
    let (contents, mut changes) = (contents(input, import, rules, listed.len())?, Changes::default());
    for (path, mode, label) in listed {
        let is_below = |folder: &Vec<u8>| path.strip_prefix(&folder[..]).is_some_and(|rest| rest.starts_with(b"/"));
        let list = match contents.get(&label) {
            _ if mode == "000000" && rules.submodules.contains(&path) => continue,
            _ if rules.submodules.iter().any(is_below) => &mut changes.in_submodules,
            _ if mode == "000000" => &mut changes.deleted,
            _ if path.ends_with(rules.mark.as_bytes()) => {
                changes.nested.push(path[..path.len() - rules.mark.len()].to_owned());
                continue;
            }
            None => &mut changes.past_the_total,
            Some(Content::TooLarge) => &mut changes.too_large,
            Some(Content::Imported(mark, bytes)) => {
                if mode == LINK && bytes.as_ref().is_none_or(|target| leads_out(&path, target)) {
                    changes.links_out.push(path.clone());
                }
                changes.written.push((path, mode, *mark));
                continue;
            }
        };
        list.push(path);
    }
    Ok(changes)
}

fn contents(
    mut input: impl BufRead,
    import: &mut impl Write,
    rules: &Rules,
    most: usize,
) -> io::Result<HashMap<String, Content>> {
    let mut contents = HashMap::new();
    for mark in 1..=most {
        let Some(head) = field(&mut input, b'\n')? else { break };
        let (label, about) = split_once(&head, b' ').ok_or_else(malformed)?;
        let size = about.strip_prefix(b"blob ").and_then(|size| str::from_utf8(size).ok()?.parse::<u64>().ok());
        let (size, mut bytes) = (size.ok_or_else(malformed)?, Vec::new());
        let mut with_its_end = (&mut input).take(size.saturating_add(1));
        let count = match size <= rules.max_file {
            true => with_its_end.read_to_end(&mut bytes)? as u64,
            false => io::copy(&mut with_its_end, &mut io::sink())?,
        };
        bytes.pop();
        let content = if size > rules.max_file || bytes == rules.mark.as_bytes() {
            Content::TooLarge
        } else if count <= size {
            break;
        } else {
            write!(import, "blob\nmark :{mark}\ndata {size}\n")?;
            import.write_all(&bytes)?;
            Content::Imported(mark, (size <= 512).then_some(bytes))
        };
        contents.insert(String::from_utf8_lossy(label).into_owned(), content);
    }
    Ok(contents)
}

/// `None` if the input ends first.
fn field(input: &mut impl BufRead, end: u8) -> io::Result<Option<Vec<u8>>> {
    let mut field = Vec::new();
    input.take(MAX_PATH_BYTES + 1).read_until(end, &mut field)?;
    Ok((field.pop() == Some(end)).then_some(field))
}

fn leads_out(link: &[u8], target: &[u8]) -> bool {
    let depth = link.iter().filter(|byte| **byte == b'/').count();
    let step = |depth: usize, part: &[u8]| match part {
        b".." => depth.checked_sub(1),
        b"." | b"" => Some(depth),
        _ => Some(depth + 1),
    };
    target.starts_with(b"/") || target.split(|byte| *byte == b'/').try_fold(depth, step).is_none()
}

fn malformed() -> io::Error {
    io::Error::other("the sandbox's list of changes is cut short or malformed")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(input: &str) -> io::Result<(Changes, String)> {
        let (rules, mut import) =
            (Rules { mark: "MARK".into(), max_file: 5, submodules: vec![b"sub".into()] }, Vec::new());
        read(input.as_bytes(), &mut import, &rules).map(|changes| (changes, String::from_utf8(import).unwrap()))
    }

    #[test]
    fn every_cut_of_the_input_is_an_error_or_names_what_is_missing() {
        let list = ":0 100644 0 a A\0one\0:0 120000 0 b A\0d/up\0:0 160000 0 c A\0fake\0:160000 000000 0 0 D\0sub\0\0";
        let whole = format!("{list}a blob 2\nhi\nb blob 5\n../..\n");
        let (changes, import) = parsed(&whole).unwrap();
        assert_eq!(import, "blob\nmark :1\ndata 2\nhiblob\nmark :2\ndata 5\n../..");
        let written = vec![(b"one".into(), "100644", 1), (b"d/up".into(), LINK, 2)];
        assert_eq!(changes, Changes { written, links_out: vec![b"d/up".into()], ..Changes::default() });
        for length in 0..whole.len() {
            match parsed(&whole[..length]) {
                Ok((changes, _)) => {
                    assert!(changes.written.len() < 2 && changes.written.len() + changes.past_the_total.len() == 2)
                }
                Err(_) => assert!(length < list.len()),
            }
        }
    }

    #[test]
    fn a_content_cannot_carry_commands_to_the_import_or_claim_memory() {
        let (changes, import) =
            parsed(":0 100644 0 a A\0big\0\0a blob 18446744073709551615\nx\nreset refs/heads/x\n").unwrap();
        assert_eq!((changes.too_large, import), (vec![b"big".into()], String::new()));
    }
}
