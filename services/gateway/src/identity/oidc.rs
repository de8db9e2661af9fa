//! Signing people in at an OpenID provider. The provider's tokens are used for that one exchange, and are not kept.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::future::BoxFuture;
use openidconnect::core::{
    CoreAuthenticationFlow, CoreClient, CoreClientAuthMethod, CoreGenderClaim, CoreIdToken, CoreJwsSigningAlgorithm,
    CoreProviderMetadata,
};
use openidconnect::{
    AsyncHttpClient, AuthType, AuthorizationCode, ClaimsVerificationError, ClientId, ClientSecret, CsrfToken,
    EndpointMaybeSet, EndpointNotSet, EndpointSet, HttpRequest, HttpResponse, IssuerUrl, Nonce, OAuth2TokenResponse,
    PkceCodeChallenge, PkceCodeVerifier, RedirectUrl, RequestTokenError, Scope, UserInfoClaims,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use toolyard_catalog::JsonObject;
use toolyard_common::data_dir::random_secret;
use toolyard_common::http as outgoing;
use toolyard_common::settings::Settings;
use url::Url;

use super::{Claims, principal};

const FRESH_FOR: Duration = Duration::from_mins(5);
const RETRY_AFTER: Duration = Duration::from_secs(2);
const LEEWAY: Duration = Duration::from_mins(1);
const MAX_ANSWER_BYTES: usize = 1 << 20;

type Client =
    CoreClient<EndpointSet, EndpointNotSet, EndpointNotSet, EndpointNotSet, EndpointMaybeSet, EndpointMaybeSet>;
type Discovered = std::result::Result<Arc<CoreProviderMetadata>, String>;

/// What ties the provider's answer to one browser's request.
#[derive(Serialize, Deserialize)]
pub struct Challenge {
    pub state: String,
    nonce: String,
    verifier: String,
}

pub struct Oidc {
    settings: Arc<Settings>,
    issuer: IssuerUrl,
    callback: RedirectUrl,
    http: Http,
    discovered: tokio::sync::Mutex<Option<(Instant, Discovered)>>,
}

#[derive(Debug, Serialize, Deserialize)]
struct OtherClaims(JsonObject);

impl openidconnect::AdditionalClaims for OtherClaims {}

impl Oidc {
    pub fn new(settings: &Arc<Settings>, callback: String) -> Result<Self> {
        Ok(Self {
            settings: settings.clone(),
            issuer: IssuerUrl::new(settings.oidc_issuer.clone().unwrap_or_default())?,
            callback: RedirectUrl::new(callback)?,
            http: Http(outgoing::trusted(settings, Duration::from_secs(8))?),
            discovered: tokio::sync::Mutex::default(),
        })
    }

    /// The provider's metadata and keys, no older than `age`.
    async fn discover(&self, age: Duration) -> Result<Arc<CoreProviderMetadata>> {
        let mut last = self.discovered.lock().await;
        let is_usable =
            |(when, found): &(Instant, Discovered)| when.elapsed() < if found.is_ok() { age } else { RETRY_AFTER };
        let (_, found) = match last.take().filter(is_usable) {
            Some(known) => last.insert(known),
            None => {
                let found = CoreProviderMetadata::discover_async(self.issuer.clone(), &self.http).await;
                last.insert((Instant::now(), found.map(Arc::new).map_err(|error| format!("{:#}", anyhow!(error)))))
            }
        };
        found
            .clone()
            .map_err(|why| anyhow!("the provider at TOOLYARD_OIDC_ISSUER ({}) cannot be used: {why}", *self.issuer))
    }

    pub async fn check(&self) -> Result<()> {
        self.discover(FRESH_FOR).await.map(drop)
    }

    fn client(&self, provider: &CoreProviderMetadata) -> Client {
        let id = ClientId::new(self.settings.oidc_client_id.clone().unwrap_or_default());
        let secret =
            self.settings.oidc_client_secret.as_ref().map(|secret| ClientSecret::new(secret.expose().to_owned()));
        let methods = provider.token_endpoint_auth_methods_supported();
        let takes_basic = methods.is_none_or(|methods| methods.contains(&CoreClientAuthMethod::ClientSecretBasic));
        CoreClient::from_provider_metadata(provider.clone(), id, secret)
            .set_redirect_uri(self.callback.clone())
            .set_auth_type(if takes_basic { AuthType::BasicAuth } else { AuthType::RequestBody })
    }

    /// Where to send the browser.
    pub async fn begin(&self) -> Result<(Url, Challenge)> {
        let provider = self.discover(FRESH_FOR).await?;
        let mut scopes = self.settings.oidc_scopes.clone();
        if scopes.is_empty() {
            let offers_groups =
                provider.scopes_supported().is_some_and(|offered| offered.iter().any(|scope| **scope == "groups"));
            scopes.extend(["email", "profile"].into_iter().chain(offers_groups.then_some("groups")).map(String::from));
        }
        let (code_challenge, verifier) = PkceCodeChallenge::new_random_sha256();
        let (url, state, nonce) = self
            .client(&provider)
            .authorize_url(
                CoreAuthenticationFlow::AuthorizationCode,
                || CsrfToken::new(random_secret()),
                Nonce::new_random,
            )
            .add_scopes(scopes.into_iter().filter(|scope| scope != "openid").map(Scope::new))
            .set_pkce_challenge(code_challenge)
            .url();
        Ok((
            url,
            Challenge { state: state.into_secret(), nonce: nonce.secret().clone(), verifier: verifier.into_secret() },
        ))
    }

    /// `issuer` is the `iss` that came back with the code, if one did.
    pub async fn finish(&self, challenge: Challenge, code: &str, issuer: Option<&str>) -> Result<Claims> {
        ensure!(issuer.is_none_or(|issuer| issuer == *self.issuer), "the answer is from another issuer");
        let mut client = self.client(&*self.discover(FRESH_FOR).await?);
        let exchange = client.exchange_code(AuthorizationCode::new(code.to_owned()))?;
        let exchange = exchange.set_pkce_verifier(PkceCodeVerifier::new(challenge.verifier));
        // Not every error is shown as it is: one that quotes the answer would quote its tokens.
        let tokens = exchange.request_async(&self.http).await.map_err(|error| match error {
            RequestTokenError::ServerResponse(refusal) => {
                anyhow!("the provider refused the code or Toolyard's own client id and secret: {refusal}")
            }
            RequestTokenError::Request(error) => anyhow!("the provider cannot be reached: {error}"),
            _ => anyhow!("the provider's answer is malformed"),
        })?;
        let id_token = tokens.extra_fields().id_token().context("the provider sent no ID token")?;
        let nonce = Nonce::new(challenge.nonce);
        if let Err(ClaimsVerificationError::SignatureVerification(_)) = verify(&client, id_token, &nonce) {
            // It may have a new key. Only a code that the provider accepted gets this far, which bounds the rate.
            client = self.client(&*self.discover(Duration::ZERO).await?);
        }
        let subject =
            verify(&client, id_token, &nonce).map_err(|error| anyhow!(error).context("the ID token is refused"))?;
        let mut claims: JsonObject = jsonwebtoken::dangerous::insecure_decode_claims(id_token.to_string())?;
        let latest_start = (chrono::Utc::now() + LEEWAY).timestamp() as f64;
        if claims.get("nbf").is_some_and(|start| start.as_f64().is_none_or(|start| start > latest_start)) {
            bail!("the ID token is refused: it is not valid yet");
        }
        let has_other_audiences = claims.get("aud").and_then(Value::as_array).is_some_and(|all| all.len() > 1);
        if (has_other_audiences || claims.contains_key("azp"))
            && claims.get("azp").and_then(Value::as_str) != self.settings.oidc_client_id.as_deref()
        {
            bail!("the ID token is refused: it was issued to another client (azp)");
        }
        // Some providers keep the address and the groups for the user-info endpoint.
        let groups_claim = &self.settings.groups_claim;
        if (!claims.contains_key(&self.settings.email_claim) || principal::find(&claims, groups_claim).is_none())
            && let Ok(request) = client.user_info(tokens.access_token().clone(), Some(subject))
        {
            match request.request_async::<OtherClaims, _, CoreGenderClaim>(&self.http).await {
                Ok(info) => add_user_info(&mut claims, &info),
                Err(error)
                    if claims.contains_key(&self.settings.email_claim) && !self.settings.roles_go_by_groups() =>
                {
                    tracing::warn!("no groups came from the provider's user info: {error}");
                }
                Err(error) => bail!(
                    "the provider's user info, which has your address or groups, cannot be read ({error}); try again"
                ),
            }
        }
        Claims::person(&self.issuer, &claims, &self.settings).map_err(|why| anyhow!("the ID token is refused: {why}"))
    }
}

fn verify(
    client: &Client,
    token: &CoreIdToken,
    nonce: &Nonce,
) -> Result<openidconnect::SubjectIdentifier, ClaimsVerificationError> {
    use CoreJwsSigningAlgorithm::*;
    let asymmetric = [
        RsaSsaPkcs1V15Sha256,
        RsaSsaPkcs1V15Sha384,
        RsaSsaPkcs1V15Sha512,
        RsaSsaPssSha256,
        RsaSsaPssSha384,
        RsaSsaPssSha512,
        EcdsaP256Sha256,
        EcdsaP384Sha384,
        EdDsa,
    ];
    let verifier = client.id_token_verifier().set_allowed_algs(asymmetric).set_time_fn(|| chrono::Utc::now() - LEEWAY);
    // Some providers add their project as an audience. `azp` then has to name us.
    token.claims(&verifier.set_other_audience_verifier_fn(|_| true), nonce).map(|claims| claims.subject().clone())
}

/// The ID token wins. `email_verified` is taken only with the address that it speaks of.
fn add_user_info(claims: &mut JsonObject, info: &UserInfoClaims<OtherClaims, CoreGenderClaim>) {
    let Ok(Value::Object(mut info)) = serde_json::to_value(info) else { return };
    if claims.get("email").is_some_and(|address| Some(address) != info.get("email")) {
        info.remove("email_verified");
    }
    for (name, value) in info {
        claims.entry(name).or_insert(value);
    }
}

struct Http(reqwest::Client);

impl<'c> AsyncHttpClient<'c> for Http {
    type Error = std::io::Error;
    type Future = BoxFuture<'c, std::io::Result<HttpResponse>>;

    fn call(&'c self, request: HttpRequest) -> Self::Future {
        let exchange = async {
            let request = reqwest::Request::try_from(request)?;
            ensure!(outgoing::is_secure(request.url()), "it names an endpoint that is not https");
            let response = outgoing::send(reqwest::RequestBuilder::from_parts(self.0.clone(), request)).await?;
            let mut answer = HttpResponse::default();
            (*answer.status_mut(), *answer.headers_mut()) = (response.status(), response.headers().clone());
            *answer.body_mut() = outgoing::body(response, MAX_ANSWER_BYTES).await?;
            Ok(answer)
        };
        Box::pin(async { exchange.await.map_err(std::io::Error::other) })
    }
}
