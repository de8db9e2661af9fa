//! Prometheus metrics. Counters and durations are statics of the module that counts; gauges are read at each scrape.
//! A label's values must come from a short list, never from a caller or a sandbox.

use std::sync::atomic::AtomicU64;
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::encoding::text;
use prometheus_client::metrics::counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry, Unit};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

const PREFIX: &str = "toolyard";
const SECONDS: [f64; 13] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 5.0, 15.0, 60.0, 300.0];

static COUNTED: LazyLock<Mutex<Registry>> = LazyLock::new(|| Mutex::new(Registry::with_prefix(PREFIX)));

type Labels<const N: usize> = [(&'static str, String); N];

pub type Counter<const N: usize> = Declared<N, Family<Labels<N>, counter::Counter>>;
pub type Durations<const N: usize> = Declared<N, Family<Labels<N>, Histogram>>;

/// It is listed from its first use.
pub struct Declared<const N: usize, F> {
    name: &'static str,
    about: &'static str,
    labels: [&'static str; N],
    family: OnceLock<F>,
}

impl<const N: usize, F: Metric + Clone> Declared<N, F> {
    pub const fn new(name: &'static str, about: &'static str, labels: [&'static str; N]) -> Self {
        Self { name, about, labels, family: OnceLock::new() }
    }

    fn family(&self, unit: Option<Unit>, make: impl FnOnce() -> F) -> &F {
        self.family.get_or_init(|| {
            let family = make();
            match unit {
                Some(unit) => COUNTED.lock().register_with_unit(self.name, self.about, unit, family.clone()),
                None => COUNTED.lock().register(self.name, self.about, family.clone()),
            }
            family
        })
    }

    fn labelled(&self, values: [&str; N]) -> Labels<N> {
        std::array::from_fn(|index| (self.labels[index], values[index].to_owned()))
    }
}

impl<const N: usize> Counter<N> {
    pub fn add(&self, values: [&str; N], count: u64) {
        self.family(None, Family::default).get_or_create(&self.labelled(values)).inc_by(count);
    }
}

impl<const N: usize> Durations<N> {
    pub fn observe(&self, values: [&str; N], took: Duration) {
        let make = || Family::new_with_constructor((|| Histogram::new(SECONDS)) as fn() -> Histogram);
        self.family(Some(Unit::Seconds), make).get_or_create(&self.labelled(values)).observe(took.as_secs_f64());
    }
}

/// One service's readings at one moment.
pub struct Gauges(Registry);

impl Default for Gauges {
    fn default() -> Self {
        Self(Registry::with_prefix(PREFIX))
    }
}

impl Gauges {
    pub fn one(&mut self, name: &str, about: &str, value: f64) {
        let gauge = Gauge::<f64, AtomicU64>::default();
        gauge.set(value);
        self.0.register(name, about, gauge);
    }

    pub fn by<'a>(
        &mut self,
        name: &str,
        about: &str,
        label: &'static str,
        values: impl IntoIterator<Item = (&'a str, f64)>,
    ) {
        let family = Family::<Labels<1>, Gauge<f64, AtomicU64>>::default();
        values.into_iter().for_each(|(key, value)| _ = family.get_or_create(&[(label, key.to_owned())]).set(value));
        self.0.register(name, about, family);
    }
}

pub fn page(services: &[Gauges]) -> String {
    let mut page = String::new();
    let counted = COUNTED.lock();
    for registry in services.iter().map(|gauges| &gauges.0).chain([&*counted]) {
        let _ = text::encode_registry(&mut page, registry);
    }
    let _ = text::encode_eof(&mut page);
    page
}
