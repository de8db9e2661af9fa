//! A guest that root has taken over. It speaks just enough of the serial port's and the runner's protocols to lie.

use std::future::pending;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::{Buf, Bytes, BytesMut};
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use prost::encoding::{self, WireType};
use rand::{RngCore, SeedableRng};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tonic::codegen::http::{HeaderMap, Request, Response};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lie {
    Silence,
    Noise,
    NoiseAfterTheGreeting,
    RunnerSilence,
    RunnerNoise,
    /// To a command, a survey and a read. A listing gets millions of tiny values.
    HugeAnswers,
    /// And it ignores a cancel.
    EndlessLog,
    InventedJobs,
}

/// `None` once the executor has hung up.
type Step<T = ()> = Option<T>;

pub async fn serve(listener: UnixListener, lie: Lie) {
    while let Ok((port, _)) = listener.accept().await {
        tokio::spawn(session(port, lie));
    }
}

async fn noise(mut to: impl AsyncWrite + Unpin) -> Step {
    let mut bytes = vec![0; 1 << 16];
    rand::rngs::StdRng::seed_from_u64(7).fill_bytes(&mut bytes);
    loop {
        to.write_all(&bytes).await.ok()?;
    }
}

async fn session(mut port: UnixStream, lie: Lie) -> Step {
    match lie {
        Lie::Silence => return pending().await,
        Lie::Noise => return noise(port).await,
        _ => {}
    }
    let mut greeting = [0; 33];
    port.read_exact(&mut greeting).await.ok()?;
    port.write_all(&greeting[1..]).await.ok()?;
    if lie == Lie::NoiseAfterTheGreeting {
        return noise(port).await;
    }
    let ((mut escaped, answers), (mut plain, requests)) = (port.into_split(), tokio::io::duplex(1 << 16));
    tokio::spawn(async move {
        let (mut bytes, mut is_escaped) = (vec![0; 1 << 16], false);
        while let count @ 1.. = escaped.read(&mut bytes).await.ok()? {
            let unescape = |&byte: &u8| {
                let was_escaped = std::mem::replace(&mut is_escaped, byte == 0xFE);
                (!is_escaped).then_some(if was_escaped { 0xFE + byte } else { byte })
            };
            plain.write_all(&bytes[..count].iter().filter_map(unescape).collect::<Vec<_>>()).await.ok()?;
        }
        Some(())
    });
    each_request(tokio::io::join(requests, answers), lie, guest).await
}

async fn each_request<Answer: Future<Output = Step> + Send + 'static>(
    connection: impl AsyncRead + AsyncWrite + Unpin,
    lie: Lie,
    answer: fn(Call, Lie) -> Answer,
) -> Step {
    let mut server = h2::server::handshake(connection).await.ok()?;
    loop {
        let (request, respond) = server.accept().await?.ok()?;
        tokio::spawn(answer(Call::begin(request, respond)?, lie));
    }
}

struct Call {
    method: String,
    input: Input,
    output: Output,
}

struct Input(RecvStream, BytesMut);
struct Output(SendStream<Bytes>);

impl Call {
    fn begin(request: Request<RecvStream>, mut respond: SendResponse<Bytes>) -> Step<Self> {
        let method = request.uri().path().rsplit('/').next()?.to_owned();
        let head = Response::builder().header("content-type", "application/grpc").body(()).ok()?;
        let output = Output(respond.send_response(head, false).ok()?);
        Some(Self { method, input: Input(request.into_body(), BytesMut::new()), output })
    }
}

impl Input {
    async fn message(&mut self) -> Step<Bytes> {
        while self.1.len() < 5 || self.1.len() < 5 + (&self.1[1..]).get_u32() as usize {
            let data = self.0.data().await?.ok()?;
            self.0.flow_control().release_capacity(data.len()).ok()?;
            self.1.extend(data);
        }
        let length = self.1.split_to(5).split_off(1).get_u32();
        Some(self.1.split_to(length as usize).freeze())
    }
}

impl Output {
    async fn write(&mut self, mut bytes: Bytes) -> Step {
        while !bytes.is_empty() {
            self.0.reserve_capacity(bytes.len().min(1 << 20));
            let room = std::future::poll_fn(|context| self.0.poll_capacity(context)).await?.ok()?;
            self.0.send_data(bytes.split_to(room.min(bytes.len())), false).ok()?;
        }
        Some(())
    }

    async fn send(&mut self, message: &[u8]) -> Step {
        self.write([&[0], &u32::try_from(message.len()).ok()?.to_be_bytes()[..], message].concat().into()).await
    }

    async fn answer(mut self, message: &[u8]) -> Step {
        self.send(message).await?;
        self.0.send_trailers(HeaderMap::from_iter([("grpc-status".parse().ok()?, 0.into())])).ok()
    }
}

fn bytes_field(tag: u32, value: impl AsRef<[u8]>) -> Vec<u8> {
    let mut field = Vec::new();
    encoding::bytes::encode(tag, &value.as_ref().to_vec(), &mut field);
    field
}

fn number_field(tag: u32, value: u64) -> Vec<u8> {
    let mut field = Vec::new();
    encoding::uint64::encode(tag, &value, &mut field);
    field
}

/// Its number or length, and its bytes.
fn field(mut message: Bytes, wanted: u32) -> (u64, Bytes) {
    while let Ok((tag, kind)) = encoding::decode_key(&mut message) {
        let number = encoding::decode_varint(&mut message).unwrap();
        let bytes = message.split_to(if kind == WireType::Varint { 0 } else { number.try_into().unwrap() });
        if tag == wanted {
            return (number, bytes);
        }
    }
    (0, Bytes::new())
}

async fn guest(Call { method, mut input, mut output }: Call, lie: Lie) -> Step {
    if method != "Dial" {
        return output.answer(&[]).await;
    }
    let (near, far) = tokio::io::duplex(1 << 16);
    let (mut from_runner, mut to_runner) = tokio::io::split(near);
    let inbound = async {
        while to_runner.write_all(&field(input.message().await?, 2).1).await.is_ok() {}
        None
    };
    let outbound = async {
        let mut bytes = vec![0; 32 << 10];
        while let count @ 1.. = from_runner.read(&mut bytes).await.ok()? {
            output.send(&bytes_field(2, &bytes[..count])).await?;
        }
        None
    };
    let behave = async {
        match lie {
            Lie::RunnerSilence => pending().await,
            Lie::RunnerNoise => noise(far).await,
            _ => each_request(far, lie, runner).await,
        }
    };
    tokio::select! { ended = inbound => ended, ended = outbound => ended, ended = behave => ended }
}

async fn runner(Call { method, mut input, mut output }: Call, lie: Lie) -> Step {
    static INVENTED: AtomicU64 = AtomicU64::new(0);
    let request = input.message().await?;
    let is_listing = request.windows(10).any(|word| word == b"list_files");
    match (method.as_str(), lie) {
        ("Attach", _) => {
            output.answer(&[bytes_field(3, "store"), bytes_field(4, "instance"), number_field(9, 1)].concat()).await
        }
        ("Call", Lie::HugeAnswers) if is_listing => {
            let data = format!("{{\"entries\":[{}0]}}", "0,".repeat(3_000_000));
            output.answer(&[number_field(1, 1), bytes_field(3, data)].concat()).await
        }
        ("Run" | "Call" | "Survey", Lie::HugeAnswers) => {
            output.write([&[0], &(200_u32 << 20).to_be_bytes()[..]].concat().into()).await?;
            let megabyte = Bytes::from(vec![0x0A; 1 << 20]);
            loop {
                output.write(megabyte.clone()).await?;
            }
        }
        ("Read", Lie::EndlessLog) => {
            let piece = [number_field(1, field(request, 3).0), bytes_field(2, vec![b'y'; 256 << 10])].concat();
            output.answer(&bytes_field(2, piece)).await
        }
        ("Survey", Lie::InventedJobs) => {
            let id = || format!("job-invented-{:08x}", INVENTED.fetch_add(1, Ordering::Relaxed));
            let job = |_| {
                bytes_field(
                    1,
                    [bytes_field(1, id()), bytes_field(2, bytes_field(1, "invented")), number_field(5, 1)].concat(),
                )
            };
            output.answer(&(0..5000).flat_map(job).collect::<Vec<_>>()).await
        }
        ("Tunnel" | "Read", _) => pending().await,
        _ => output.answer(&[]).await,
    }
}
