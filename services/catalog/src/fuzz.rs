use serde_json::{Value, json};
use toolyard_fuzz::Fuzzer;
use toolyard_proto::v1::{CommandSpec, Keep, OutputShape, ResourceClass};

use crate::capture::Capture;
use crate::classify::{classify, is_cleanup};
use crate::text::units;
use crate::{Catalog, Limits};

#[test]
fn checked_arguments_pass_a_second_check_and_refusals_are_short() {
    let catalog = Catalog::new(Limits::default());
    let calls: Vec<Value> = serde_json::from_str(include_str!("../../../e2e/clients/examples.json")).unwrap();
    let examples = calls.iter().map(|call| {
        // With the defaults written out, so that they are mutated too.
        let (tool, given) =
            (catalog.get(call["tool"].as_str().unwrap()).unwrap(), call["arguments"].as_object().unwrap());
        json!({ tool.name: tool.check(given.clone()).map_or_else(|_| given.clone(), |checked| checked.arguments) })
            .to_string()
    });
    Fuzzer::new(examples).words("null None True 2e1 [] [\"a\"] cwd mode args edits timeout_seconds").json(|call| {
        let Some((name, Value::Object(given))) = call.as_object().and_then(|call| call.iter().next()) else {
            return false;
        };
        let Some(tool) = catalog.get(name) else { return false };
        let checked = tool.check(given.clone()).inspect_err(|failure| assert!(failure.message.len() < 1500));
        checked.inspect(|first| assert!(tool.check(first.arguments.clone()).unwrap().ignored.names.is_empty())).is_ok()
    });
}

#[test]
fn quoted_text_is_never_taken_for_a_command() {
    let of = |line: &str| CommandSpec { shell_line: line.to_owned(), ..CommandSpec::default() };
    let examples =
        ["cd a && CI=1 timeout 5m npm run test", "cat <<'END'\nmake\nEND\nrm -r x", "bash -lc 'uv run pytest' # a"];
    Fuzzer::new(examples).words("make sudo python -m bash -c << <<< $( ) ` && | ; >& \\\n").text(|line| {
        let echoed = of(&format!("echo '{}'", line.replace('\'', r"'\''")));
        assert!(classify(&echoed) == ResourceClass::Light && !is_cleanup(&echoed));
        classify(&of(line)) != ResourceClass::Light || is_cleanup(&of(line))
    });
}

#[test]
fn shaped_output_fits_and_does_not_depend_on_its_pieces() {
    Fuzzer::new(["a€\r\n😀é\n".repeat(12), "x".repeat(700)]).rounds(200).bytes(|output| {
        let keep = [Keep::Head, Keep::Tail, Keep::BothEnds][output.len() % 3];
        let shape = OutputShape { keep: keep.into(), max_chars: 100, max_lines: output.len() as u64 % 5 };
        let [whole, in_pieces] = [usize::MAX, 1 + output.len() % 7].map(|size| {
            let mut capture = Capture::new(shape);
            output.chunks(size).for_each(|piece| capture.append(piece));
            capture.shape(true)
        });
        assert_eq!(whole, in_pieces);
        assert_eq!(whole.total_chars, units(&String::from_utf8_lossy(output)));
        assert!(units(&whole.text) <= 100);
        assert!(str::from_utf8(output).is_err() || output.contains(&0xEF) || !whole.text.contains('\u{FFFD}'));
        whole.dropped_chars > 0
    });
}
