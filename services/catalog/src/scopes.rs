//! Scopes. None implies another, but for [`ALL_SCOPES`].

/// The scope that implies every other.
pub const ALL_SCOPES: &str = "mcp:tools";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Read,
    Exec,
    HostRead,
    HostExec,
    Admin,
}

impl Scope {
    pub const ALL: [Self; 5] = [Self::Read, Self::Exec, Self::HostRead, Self::HostExec, Self::Admin];

    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "mcp:devbox:read",
            Self::Exec => "mcp:devbox:exec",
            Self::HostRead => "mcp:host:read",
            Self::HostExec => "mcp:host:exec",
            Self::Admin => "mcp:admin",
        }
    }

    /// For a person who is asked to grant it.
    pub fn about(self) -> &'static str {
        match self {
            Self::Read => "Read your workspaces' files, your jobs and their logs",
            Self::Exec => "Run commands and change files in your workspaces, and create, share and delete them",
            Self::HostRead => "Read files on the workers' own machines",
            Self::HostExec => "Run commands on the workers' own machines, with no isolation",
            Self::Admin => "Start, stop and rebuild your workspaces",
        }
    }

    /// What a tool of this scope also needs in a workspace that is not isolated from the host.
    pub fn on_host(self) -> Self {
        match self {
            Self::Read | Self::HostRead => Self::HostRead,
            Self::Exec | Self::Admin | Self::HostExec => Self::HostExec,
        }
    }

    pub fn is_in(self, granted: &[String]) -> bool {
        granted.iter().any(|scope| scope == ALL_SCOPES || scope == self.name())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Scopes(u8);

impl Scopes {
    pub const ALL: Self = Self((1 << Scope::ALL.len()) - 1);

    /// Leaves out names that are not ours, such as `openid`.
    pub fn known(names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        names.into_iter().filter_map(|name| Self::named(name.as_ref())).fold(Self::default(), Self::or)
    }

    /// The error names the first that is not a scope, and those that are.
    pub fn exactly(names: &[String]) -> Result<Self, String> {
        match names.iter().find(|name| Self::named(name).is_none()) {
            Some(name) => Err(format!("{name:?} is not a scope; the scopes are {}", Self::offered().join(", "))),
            None => Ok(Self::known(names)),
        }
    }

    pub fn offered() -> Vec<&'static str> {
        std::iter::once(ALL_SCOPES).chain(Scope::ALL.map(Scope::name)).collect()
    }

    fn named(name: &str) -> Option<Self> {
        let one = Scope::ALL.into_iter().find(|scope| scope.name() == name);
        one.map(Self::from).or((name == ALL_SCOPES).then_some(Self::ALL))
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn covers(self, other: impl Into<Self>) -> bool {
        let other = other.into();
        self.and(other) == other
    }

    pub fn iter(self) -> impl Iterator<Item = Scope> {
        Scope::ALL.into_iter().filter(move |scope| self.covers(*scope))
    }

    pub fn names(self) -> Vec<String> {
        if self == Self::ALL {
            vec![ALL_SCOPES.to_owned()]
        } else {
            self.iter().map(|scope| scope.name().to_owned()).collect()
        }
    }
}

impl From<Scope> for Scopes {
    fn from(scope: Scope) -> Self {
        Self(1 << scope as u8)
    }
}

/// As OAuth writes them.
impl std::fmt::Display for Scopes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.names().join(" "))
    }
}
