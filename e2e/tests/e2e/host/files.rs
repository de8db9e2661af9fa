//! The three file tools of a host.

use serde_json::json;
use toolyard_e2e::Server;

use crate::{assert_fields, assert_has};

#[tokio::test]
async fn a_hosts_file_is_written_read_and_examined() {
    let mut server = Server::start(&[]).await;
    let (client, folder) = (&server.client.clone(), &server.folder.join("elsewhere"));
    std::fs::create_dir(folder).unwrap();
    let at = json!({ "path": "a.TXT", "working_dir": folder });
    client
        .ok("windows_host_write_large_file", json!({ "path": "a.TXT", "working_dir": folder, "content": "é\r\nb\r\n" }))
        .await;
    assert_eq!(std::fs::read(folder.join("a.TXT")).unwrap(), "é\r\nb\r\n".as_bytes());
    assert_has!(client.ok("windows_host_read_large_file", at.clone()).await.data(), { "content_base64": "w6kNCmINCg==", "eof": true });
    let sound = client.ok("windows_host_inspect_file", at.clone()).await;
    assert_has!(sound.data(), { "extension": ".txt", "line_endings": "crlf", "likely_corrupted_on_disk": false, "preview": "é\r\nb\r\n" });

    let cases: [(&[u8], _); 7] = [
        (b"se\xF1or\n", json!({ "utf8_valid": false, "likely_corrupted_on_disk": true, "line_endings": "lf" })),
        (
            "itâ€™s\r\n\n".as_bytes(),
            json!({ "suspicious_mojibake_count": 1, "likely_corrupted_on_disk": true, "line_endings": "mixed" }),
        ),
        (b"a\0b", json!({ "null_byte_count": 1, "likely_corrupted_on_disk": true, "line_endings": "none" })),
        (b"\xFF\xFEh\0i\0", json!({ "bom": "utf16le", "preview": "hi", "likely_corrupted_on_disk": false })),
        (
            b"\x7FELF\0\xFF",
            json!({ "binary_format": "elf", "text_inspection_skipped": true, "likely_corrupted_on_disk": false }),
        ),
        (b"MZ is a text", json!({ "binary_format": null })),
        ("123456789012345é".as_bytes(), json!({ "sampled_bytes": 16, "utf8_valid": true })),
    ];
    for (content, expected) in cases {
        std::fs::write(folder.join("b"), content).unwrap();
        crate::assert_members(
            client.ok("windows_host_inspect_file", json!({ "path": folder.join("b"), "max_bytes": 16 })).await.data(),
            &expected,
        );
    }
    let absent = client.ok("windows_host_inspect_file", json!({ "path": "~/absent" })).await;
    assert_has!(absent.data(), { "exists": false, "resolved_path": server.folder.join("home/absent") });
    assert_fields(
        absent.data(),
        "requested_path is_file syntax_invalid observations repair_hints sha256 powershell_syntax",
    );

    server.process.stop().await;
    server.restart(&[("ENABLE_HOST_EXEC", "false")]).await;
    for tool in ["windows_host_read_large_file", "windows_host_inspect_file", "windows_host_write_large_file"] {
        client.call(tool, at.clone()).await.failed("HOST_EXEC_DISABLED", &[]);
    }
    client.call("host_computer_windows", json!({})).await.failed("HOST_EXEC_DISABLED", &[]);
    client.terminal("open", json!({})).await.failed("HOST_EXEC_DISABLED", &[]);
    client.call("devbox_share", json!({ "action": "port", "port": 1 })).await.failed("HOST_EXEC_DISABLED", &[]);
}
