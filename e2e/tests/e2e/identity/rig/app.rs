//! An OAuth client whose every parameter a test can change.

use std::ops::Deref;

use reqwest::Method;
use serde_json::Value;
use toolyard_e2e::{Client, Settings};

use super::{Team, assert_contains, changed, form, header};

/// The example of RFC 7636.
pub const VERIFIER: &str = "dBjftJeZ4CVP-mB92K27uhbUJU1p1r_wW1gFWFOEjXk";
const CHALLENGE: &str = "E9Melhoa2OwvFrEMTJguCHaoeK1t8URWbuGJSstw-cM";

const STATE: &str = "a+b &c=é";

#[derive(Clone)]
pub struct App<'a> {
    pub team: &'a Team,
    pub id: String,
    pub secret: String,
    pub redirect: String,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    json: Value,
}

impl Deref for Reply {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.json
    }
}

impl Reply {
    pub async fn of(request: reqwest::RequestBuilder) -> Self {
        let response = request.send().await.unwrap();
        assert_eq!(header(&response, "cache-control"), "no-store");
        Self { status: response.status().as_u16(), json: response.json().await.unwrap() }
    }

    #[track_caller]
    pub fn text(&self, name: &str) -> &str {
        self[name].as_str().unwrap_or_else(|| panic!("no {name} in {self:?}"))
    }

    #[track_caller]
    pub fn access(&self) -> &str {
        self.text("access_token")
    }

    #[track_caller]
    pub fn client(&self, team: &Team) -> Client {
        team.front.with_token(self.access())
    }

    #[track_caller]
    pub fn failed(&self, status: u16, error: &str, why: &str) {
        assert_eq!((self.status, self.text("error")), (status, error), "{self:?}");
        assert_contains(self.text("error_description"), why);
    }
}

impl<'a> App<'a> {
    pub async fn register(team: &'a Team, metadata: &Value) -> Self {
        let made = Reply::of(team.front.bare(Method::POST, "/register").json(metadata)).await;
        assert_eq!((made.status, &made["redirect_uris"]), (201, &metadata["redirect_uris"]), "{made:?}");
        let [id, secret, redirect] = [&made["client_id"], &made["client_secret"], &made["redirect_uris"][0]]
            .map(|text| text.as_str().unwrap_or_default().to_owned());
        Self { team, id, secret, redirect }
    }

    pub fn published(team: &'a Team, id: &str, redirect: &str) -> Self {
        Self { team, id: id.to_owned(), secret: String::new(), redirect: redirect.to_owned() }
    }

    pub fn returning_to(&self, redirect: &str) -> Self {
        Self { redirect: redirect.to_owned(), ..self.clone() }
    }

    pub fn url(&self, changes: Settings) -> String {
        let resource = format!("{}/mcp", self.team.base);
        let usual = [
            ("response_type", "code"),
            ("client_id", self.id.as_str()),
            ("redirect_uri", &self.redirect),
            ("code_challenge", CHALLENGE),
            ("code_challenge_method", "S256"),
            ("state", STATE),
            ("resource", &resource),
        ];
        format!("{}/authorize?{}", self.team.base, form(&changed(&usual, changes)))
    }

    /// A parameter of the answer with which a browser came back.
    #[track_caller]
    pub fn answer(&self, back: &super::Page, name: &str) -> String {
        assert!(back.url.as_str().starts_with(&self.redirect), "{}: {}", back.url, back.text());
        assert_eq!(
            (back.status, back.param("state"), back.param("iss")),
            (302, STATE.to_owned(), self.team.base.clone())
        );
        back.param(name)
    }

    pub async fn code(&self, person: &str, changes: Settings<'_>) -> String {
        self.answer(&self.team.browser().approve(&self.url(changes), person).await, "code")
    }

    pub fn request(&self, path: &str, fields: Settings<'_>) -> reqwest::RequestBuilder {
        let fields = changed(&[("client_id", &self.id), ("client_secret", &self.secret)], fields);
        self.team
            .front
            .bare(Method::POST, path)
            .header("content-type", "application/x-www-form-urlencoded")
            .body(form(&fields))
    }

    pub async fn exchange(&self, code: &str, changes: Settings<'_>) -> Reply {
        let usual = [
            ("grant_type", "authorization_code"),
            ("code", code),
            ("code_verifier", VERIFIER),
            ("redirect_uri", &self.redirect),
        ];
        Reply::of(self.request("/token", &changed(&usual, changes))).await
    }

    pub async fn connect(&self, person: &str, changes: Settings<'_>) -> Reply {
        self.exchange(&self.code(person, changes).await, &[]).await
    }

    pub async fn refresh(&self, tokens: &Reply, changes: Settings<'_>) -> Reply {
        let usual = [("grant_type", "refresh_token"), ("refresh_token", tokens.text("refresh_token"))];
        Reply::of(self.request("/token", &changed(&usual, changes))).await
    }

    pub async fn revoke(&self, token: &str) {
        assert_eq!(Reply::of(self.request("/revoke", &[("token", token)])).await.status, 200);
    }
}
