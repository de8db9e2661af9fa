//! Character sets, kinds of document, and documents that break their parser.

use std::future::ready;

use serde_json::json;
use toolyard_e2e::web::{self, Web, reply};

use super::*;
use crate::assert_has;

const RUSSIAN_1251: &[u8] = b"\xc7\xe5\xe1\xf0\xfb \xef\xe0\xf1\xf3\xf2\xf1\xff \xf3 \xf0\xe5\xea\xe8 \xed\xe0 \xf0\xe0\xf1\xf1\xe2\xe5\xf2\xe5. ";
const RUSSIAN: &str = "Зебры пасутся у реки на рассвете.";

#[tokio::test]
async fn text_is_read_in_its_own_character_set_and_format() {
    let page = |head: &str, words: &[u8]| {
        [format!("<html><head>{head}</head><body><p>").as_bytes(), &words.repeat(12)].concat()
    };
    let utf16 = format!("\u{FEFF}{}", RUSSIAN.repeat(9)).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let markdown = "# Notes\r\n\r\n    indented_code(*args)\r\n\r\n".repeat(5);
    let cases: Vec<(&str, Vec<u8>, &str, &str)> = vec![
        (
            "text/html; charset=\"ISO-8859-1\"",
            page("<meta charset=utf-8>", b"\x93Caf\xe9\x94 for 5 \x80. "),
            "html",
            "“Café” for 5 €.",
        ),
        (
            "text/html",
            page("<META CHARSET='shift_jis'>", b"\x83\x56\x83\x7d\x83\x45\x83\x7d\x81\x42"),
            "html",
            "シマウマ。",
        ),
        (
            "text/html",
            page("<meta http-equiv=Content-Type content='text/html; charset=cp1251'>", RUSSIAN_1251),
            "html",
            RUSSIAN,
        ),
        ("text/html", page("", RUSSIAN_1251), "html", RUSSIAN),
        ("application/octet-stream", page("", RUSSIAN.as_bytes()), "html", RUSSIAN),
        ("text/html", page("", b"About 10<sup>6</sup> &lt;a_b&gt; *stars*. "), "html", "About 10^6 <a_b> *stars*."),
        (
            "text/html",
            page("", b"<code><span>def</span><span class=w> </span><span>zebra</span></code> is here. "),
            "html",
            "def zebra is",
        ),
        ("text/plain", utf16, "text", RUSSIAN),
        ("text/markdown", markdown.into(), "text", "# Notes\n\n    indented_code(*args)\n"),
        (
            "application/ld+json",
            format!("[{}1]", "{\"price\": 1.10}, ".repeat(9)).into(),
            "structured_data",
            "{\"price\": 1.10}",
        ),
    ];
    let served = cases.clone();
    let web =
        Web::start(1, move |visit| {
            let case = visit.path[1..].parse().ok().and_then(|index: usize| served.get(index));
            ready(case.map_or_else(
                || web::status(404),
                |(kind, body, ..)| reply(200, &[("content-type", kind)], body.clone()),
            ))
        })
        .await;
    let server = serve(&web, &web, &[]).await;
    for (index, (_, _, kind, words)) in cases.iter().enumerate() {
        let document = fetch(&server.client, &web.url(0, &format!("/{index}")), json!({})).await;
        assert_has!(document, { "status": "ok", "source_kind": kind });
        assert!(text(&document, "excerpt").contains(words), "{index}: {document}");
    }
}

#[tokio::test]
async fn the_text_says_what_the_page_says() {
    let cases = [
        (
            "<p>Up to 10<SUP class=e>7</SUP> since <time>1 May</time>, for <del>$50</del> <ins>$30</ins>.",
            "Up to 10^7 since 1 May, for ~~$50~~ $30.",
        ),
        ("<p>So <math alttext='x^2'><msup><mi>x</mi><mn>2</mn></msup></math> grows.", "So x^2 grows."),
        (
            "<pre><code><span class=hljs-comment># not as root</span><br>rm -r build</code></pre>",
            "```\n# not as root\nrm -r build\n```",
        ),
        (
            "<section id=related-work><h2>Related work</h2><p>Others counted stripes.</section>",
            "## Related work\n\nOthers counted stripes.",
        ),
        ("<dl><dt id=guc-shared-buffers>shared_buffers<dd>Sets the memory.</dl>", "shared_buffers\n\nSets the memory."),
        ("<figure><img src=a.png><figcaption>A foal, in 2019</figcaption></figure>", "A foal, in 2019"),
        ("<details><summary>Why</summary>Against flies.</details>", "Why\n\nAgainst flies."),
        ("<ol start=3><li>Graze<li><p>Rest</p></ol>", "3. Graze\n\n4. Rest"),
        (
            "<table><tr><th>Kind<th>Place<th>Count<tr><td rowspan=2>Plains<td>Kenya<td>7<tr><td>Chad<td>8<tr><td colspan=2>All<td>15</table>",
            "| Plains | Kenya | 7 |\n| Plains | Chad | 8 |\n| All |  | 15 |",
        ),
    ];
    let page = article("marked up").replace("</article>", &cases.map(|(markup, _)| markup).concat());
    let web =
        Web::start(1, move |visit| ready(if visit.path == "/" { html(&page) } else { web::document(&visit.path) }))
            .await;
    let server = serve(&web, &web, &[]).await;
    let document = fetch(&server.client, &web.url(0, "/"), json!({ "excerpt_chars": 8000 })).await;
    for (_, words) in cases {
        assert!(text(&document, "excerpt").contains(words), "{words:?} in {}", text(&document, "excerpt"));
    }
    let asked = json!({ "query": "comment double dashes", "text_offset": 0 });
    let comments = fetch(&server.client, &web.url(0, "/postgresql/sql-syntax-lexical.html"), asked).await;
    assert!(text(&comments, "excerpt").contains("A comment is a sequence of characters"), "{comments}");
}

#[tokio::test]
async fn dates_and_metadata_are_the_pages_own() {
    let described = json!({ "@graph": [{ "@type": "Article", "datePublished": "2024-03-01", "comment": { "dateModified": "1999" } }] });
    let deep = "[".repeat(126) + &"]".repeat(126);
    let head = format!(
        "<script type='application/ld+json'>{deep}</script><script type='application/ld+json'>{{broken</script><script type='application/LD+json'>{described}</script>\
         <meta property='article:modified_time' content='2024-04-02T10:00:00Z'><body>"
    );
    let web = Web::start(1, move |visit| {
        ready(if visit.path == "/" { html(article("dated").replace("<body>", &head)) } else { any_article(&visit) })
    })
    .await;
    let server = serve(&web, &web, &[]).await;
    assert_has!(fetch(&server.client, &web.url(0, "/"), json!({})).await, {
        "published_at_reported": "2024-03-01", "modified_at_reported": "2024-04-02T10:00:00Z", "structured_metadata": [described],
    });
    assert_has!(fetch(&server.client, &web.url(0, "/plain"), json!({})).await, { "published_at_reported": null, "has_structured_metadata": false });
}

#[tokio::test]
async fn a_document_that_cannot_be_read_or_breaks_its_parser_costs_only_itself() {
    let web = Web::start(1, |visit| {
        let of_kind = |kind, body: Vec<u8>| reply(200, &[("content-type", kind)], body);
        ready(match visit.path.as_str() {
            "/hangs" => html("<div>".repeat(700_000)),
            "/overflows" => html(format!("<article><p>{}{}", "<span>".repeat(60_000), "words ".repeat(100))),
            "/damaged" => of_kind("application/pdf", b"%PDF-1.7\n1 0 obj".to_vec()),
            "/picture" => of_kind("image/png", vec![1; 500]),
            "/binary" => of_kind("application/octet-stream", vec![0; 500]),
            "/garbled" => of_kind("text/plain; charset=utf-8", vec![0xFF; 500]),
            "/brotli" => reply(200, &[("content-encoding", "br")], vec![1; 500]),
            "/long" => of_kind("text/plain", "é zebra ".repeat(200_000).into()),
            _ => any_article(&visit),
        })
    })
    .await;
    let server = serve(&web, &web, &[("TOOLYARD_PAGE_SECONDS", "8")]).await;
    let cases = [
        ("/hangs", "extraction_error"),
        ("/overflows", "extraction_error"),
        ("/damaged", "unsupported_pdf"),
        ("/picture", "unsupported_content_type"),
        ("/binary", "unsupported_content_type"),
        ("/garbled", "unsupported_encoding"),
        ("/brotli", "unsupported_encoding"),
        ("/fine", "ok"),
    ];
    let answer = server.client.ok("devbox_web_fetch", json!({ "urls": cases.map(|(path, _)| web.url(0, path)) })).await;
    let documents = answer.data()["documents"].as_array().unwrap();
    assert_eq!(
        documents.iter().map(|document| text(document, "status")).collect::<Vec<_>>(),
        cases.map(|(_, status)| status)
    );
    assert!(text(&documents[0], "error").contains("did not finish"), "{}", documents[0]);
    assert_has!(fetch(&server.client, &web.url(0, "/long"), json!({})).await, { "status": "ok", "content_truncated": true, "text_bytes": 1 << 20 });
}

#[tokio::test]
async fn a_parser_that_dies_in_mid_document_costs_that_one() {
    let web = Web::start(1, |visit| {
        ready(if visit.path == "/hangs" { html("<div>".repeat(700_000)) } else { any_article(&visit) })
    })
    .await;
    let server = serve(&web, &web, &[]).await;
    let is_a_parser = |pid: &u32| {
        std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.starts_with(b"toolyard\0parser"))
    };
    let kill = async {
        let found = async || toolyard_e2e::descendants(server.process.pid()).into_iter().find(is_a_parser).ok_or(());
        let parser = toolyard_e2e::eventually("a parser", found).await;
        assert!(std::fs::read(format!("/proc/{parser}/environ")).unwrap().is_empty(), "it has the service's secrets");
        toolyard_e2e::signal(parser, nix::sys::signal::Signal::SIGABRT);
    };
    let url = web.url(0, "/hangs");
    let (document, ()) = tokio::join!(fetch(&server.client, &url, json!({})), kill);
    assert_has!(document, { "status": "extraction_error", "error": "The parser crashed or ran out of memory" });
    assert_has!(fetch(&server.client, &web.url(0, "/fine"), json!({})).await, { "status": "ok" });
}
