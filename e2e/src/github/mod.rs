//! A stand-in for GitHub Enterprise Server on loopback, from GitHub's documentation. It keeps state, pages, sends ETags
//! and rate-limits, and git itself serves its repositories.

mod api;
mod git;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Instant, SystemTime};

use axum::body::Bytes;
use axum::extract::State;
use axum::http::request::Parts;
use axum::response::Response;
use serde_json::Value;

pub use self::git::Repository;

pub const TOKEN: &str = "stand-in-bridge-credential";

/// The token's user, who in the tests is a trusted one too.
pub const BOT: i64 = 900;

pub const LABEL: &str = "devbridge:ready";

/// An issue or a comment.
#[derive(Clone, Default)]
pub struct Post {
    pub id: i64,
    pub repository: String,
    /// The issue's.
    pub number: i64,
    pub is_a_comment: bool,
    pub author: i64,
    pub body: String,
    pub labels: Vec<String>,
    pub is_closed: bool,
    pub is_a_pull_request: bool,
    pub created: i64,
    pub updated: i64,
    /// Who and when, the oldest first.
    pub edits: Vec<(i64, i64)>,
    /// Values by JSON pointer, in place of GraphQL's own.
    pub oddities: Vec<(&'static str, Value)>,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// With its query.
    pub path: String,
    pub body: String,
    pub is_conditional: bool,
    pub status: u16,
    pub answer: Value,
    pub at: Instant,
}

impl Request {
    pub fn is_a_write(&self) -> bool {
        let is_to_git = self.path.contains(".git/");
        // git probes with an empty request before a large one.
        let is_a_push = self.path.ends_with("git-receive-pack") && self.body.contains("refs/");
        is_a_push
            || (self.method != "GET"
                && !is_to_git
                && !self.path.ends_with("graphql")
                && !self.path.ends_with("access_tokens"))
    }
}

/// Called once a write has been carried out. True loses its reply.
pub type Trap = Box<dyn FnMut(&Request) -> bool + Send>;

#[derive(Default)]
pub struct World {
    pub posts: Vec<Post>,
    repositories: Vec<String>,
    /// Old names, with the new ones.
    pub renamed: BTreeMap<String, String>,
    /// Numbers of issues.
    deleted: Vec<i64>,
    /// git gets only errors.
    pub is_git_down: bool,
    pub git_goes_down_with_a_lost_reply: bool,
    pub pulls: Vec<Value>,
    pub requests: Vec<Request>,
    pub trap: Option<Trap>,
    pub quota: i64,
    /// By resource.
    pub used: BTreeMap<&'static str, i64>,
    pub resets_at: i64,
    /// The next request meets a secondary limit, with this `Retry-After`.
    pub retry_after: Option<u64>,
    pub poll_interval: Option<u64>,
    /// The App's public key as PEM, and the tokens that it has been given, with their repositories.
    pub app_key: Option<String>,
    pub app_tokens: Vec<(String, String)>,
    next_id: i64,
}

#[derive(Clone)]
pub struct Github {
    pub url: String,
    folder: PathBuf,
    world: Arc<Mutex<World>>,
}

pub fn now() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs().cast_signed()
}

impl World {
    fn add(&mut self, post: Post) -> Post {
        self.next_id += 1;
        self.posts.push(Post { id: 1_000_000_000_000 + self.next_id, created: now(), updated: now(), ..post });
        self.posts.last().unwrap().clone()
    }

    fn add_comment(&mut self, repository: &str, number: i64, author: i64, body: &str) -> Post {
        self.issue(repository, number).updated = now();
        self.add(Post {
            repository: repository.into(),
            number,
            is_a_comment: true,
            author,
            body: body.into(),
            ..Post::default()
        })
    }

    pub fn issue(&mut self, repository: &str, number: i64) -> &mut Post {
        self.posts
            .iter_mut()
            .find(|post| !post.is_a_comment && post.repository == repository && post.number == number)
            .unwrap()
    }

    /// With its comments.
    pub fn delete_issue(&mut self, number: i64) {
        self.posts.retain(|post| post.number != number);
        self.deleted.push(number);
    }

    pub fn post(&mut self, id: i64) -> &mut Post {
        self.posts.iter_mut().find(|post| post.id == id).unwrap()
    }

    fn comments(&self, repository: &str, number: i64) -> impl Iterator<Item = &Post> {
        self.posts
            .iter()
            .filter(move |post| post.is_a_comment && post.repository == repository && post.number == number)
    }
}

impl Post {
    pub fn edit(&mut self, editor: i64, body: &str) {
        if self.edits.is_empty() {
            self.edits.push((self.author, self.created));
        }
        self.edits.push((editor, now()));
        (self.body, self.updated) = (body.to_owned(), now());
    }
}

impl Github {
    pub async fn start(folder: PathBuf) -> Self {
        let listener = tokio::net::TcpListener::bind(("127.0.0.1", 0)).await.unwrap();
        let world = World { quota: 5000, resets_at: now() + 3600, ..World::default() };
        let github =
            Self { url: format!("http://{}", listener.local_addr().unwrap()), folder, world: Arc::new(world.into()) };
        let routes = axum::Router::new().fallback(answer).layer(axum::extract::DefaultBodyLimit::disable());
        // On a thread of its own, so that it answers while its test is busy.
        let (listener, routes) = (listener.into_std().unwrap(), routes.with_state(github.clone()));
        let serve = async { axum::serve(tokio::net::TcpListener::from_std(listener).unwrap(), routes).await };
        std::thread::spawn(|| {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(serve)
        });
        github
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    /// With the label. `adjust` has its say before anyone can see it.
    pub fn open_issue(&self, repository: &str, author: i64, body: &str, adjust: impl FnOnce(&mut Post)) -> i64 {
        let mut world = self.world();
        let number = world.posts.iter().filter(|post| !post.is_a_comment && post.repository == repository).count();
        let number = (number + world.deleted.len() + 1) as i64;
        let labels = vec![LABEL.to_owned()];
        let id = world
            .add(Post { repository: repository.into(), number, author, body: body.into(), labels, ..Post::default() })
            .id;
        adjust(world.post(id));
        number
    }

    pub fn comment(&self, repository: &str, number: i64, author: i64, body: &str, adjust: impl FnOnce(&mut Post)) {
        let mut world = self.world();
        let id = world.add_comment(repository, number, author, body).id;
        adjust(world.post(id));
    }

    /// The bodies of those that the token has posted.
    pub fn bots_comments(&self, repository: &str, number: i64) -> Vec<String> {
        self.world()
            .comments(repository, number)
            .filter(|post| post.author == BOT)
            .map(|post| post.body.clone())
            .collect()
    }

    /// Those since this was last called.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.world().requests)
    }
}

async fn answer(State(github): State<Github>, head: Parts, body: Bytes) -> Response {
    let at = Instant::now();
    let (response, answer) = match head.uri.path().starts_with("/api/") {
        true => api::answer(&github.url, &mut github.world(), &head, &body),
        false => (git::answer(&github, &head, body.clone()).await, Value::Null),
    };
    let request = Request {
        method: head.method.to_string(),
        path: head.uri.to_string(),
        body: String::from_utf8_lossy(&body).into_owned(),
        is_conditional: head.headers.contains_key("if-none-match"),
        status: response.status().as_u16(),
        answer,
        at,
    };
    let mut world = github.world();
    let is_lost =
        request.is_a_write() && request.status < 300 && world.trap.as_mut().is_some_and(|trap| trap(&request));
    world.is_git_down |= is_lost && world.git_goes_down_with_a_lost_reply;
    world.requests.push(request);
    drop(world);
    if is_lost {
        // Ends the connection, with no word on stderr.
        std::panic::resume_unwind(Box::new(()));
    }
    response
}
