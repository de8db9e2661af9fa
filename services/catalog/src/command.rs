//! From the arguments of the command tools to the one [`CommandSpec`] that runs.

use toolyard_proto::SiteId;
use toolyard_proto::v1::{CommandSpec, DiskPressure, Keep, OutputShape, ResourceClass, ToolCall};

use crate::args::{self, AsUser, ClassChoice, Launch, OutputMode, Program, Shaping, ShellLine};
use crate::{Code, Definition, Failure, JsonObject, ToolId, arguments_of, classify, excerpt};

const DEFAULT_TIMEOUT_SECONDS: u32 = 7200;

/// Linux's limit on one argument of a program, less its terminator.
pub const MAX_ARGUMENT_BYTES: usize = 131_071;

/// The command and output options of a foreground tool. `None` for any other tool.
pub fn foreground(tool: ToolId, call: &ToolCall) -> Result<Option<(CommandSpec, OutputShape)>, Failure> {
    // The host tools take the same arguments, less `user`.
    let (spec, shaping) = match tool {
        ToolId::Exec | ToolId::ExecReadonly | ToolId::HostExec => {
            let args::Exec { line, launch, user, shaping } = arguments_of(call)?;
            let spec = CommandSpec { read_only: tool == ToolId::ExecReadonly, ..shell_line(line) };
            (complete(spec, launch, user, ClassChoice::Auto)?, shaping)
        }
        ToolId::RunProgram | ToolId::HostRunProgram => {
            let args::RunProgram { program, launch, user, shaping } = arguments_of(call)?;
            (complete(bare_program(program)?, launch, user, ClassChoice::Auto)?, shaping)
        }
        _ => return Ok(None),
    };
    Ok(Some((spec, shape(&shaping))))
}

/// What a new terminal runs. With no shell line, that is the shell itself.
pub fn in_terminal(args: &args::Terminal) -> Result<CommandSpec, Failure> {
    let line = ShellLine { command: args.command.clone().unwrap_or_default() };
    let launch = Launch { working_dir: args.working_dir.clone(), timeout_seconds: None };
    complete(shell_line(line), launch, AsUser { user: args.user.clone() }, ClassChoice::Service)
}

/// The output options in a foreground tool's unchecked arguments. `None` for any other tool.
pub fn output_shape(definition: &Definition, arguments: &JsonObject) -> Option<OutputShape> {
    definition.input_schema["properties"].get("output_mode")?;
    let checked = definition.check(arguments.clone()).ok()?;
    serde_json::from_value(checked.arguments.into()).ok().as_ref().map(shape)
}

pub fn exec_start(call: &ToolCall) -> Result<CommandSpec, Failure> {
    let args::ExecStart { line, launch, user, scheduling, read_only, .. } = arguments_of(call)?;
    complete(CommandSpec { read_only, ..shell_line(line) }, launch, user, scheduling.resource_class)
}

pub fn run_program_start(call: &ToolCall) -> Result<CommandSpec, Failure> {
    let args::RunProgramStart { program, launch, user, scheduling, input, .. } = arguments_of(call)?;
    let spec = CommandSpec { input: input.unwrap_or_default(), ..bare_program(program)? };
    complete(spec, launch, user, scheduling.resource_class)
}

pub fn job_submit(args: args::JobSubmit) -> Result<CommandSpec, Failure> {
    let given = |text: Option<String>| text.filter(|text| !text.trim().is_empty());
    let spec = match (given(args.command), given(args.program)) {
        (Some(command), None) if args.args.is_empty() && args.input.is_none() => shell_line(ShellLine { command }),
        (Some(_), None) => return Err(Failure::invalid("`args` and `input` go only with `program`.")),
        (None, Some(program)) => {
            CommandSpec { input: args.input.unwrap_or_default(), ..bare_program(Program { program, args: args.args })? }
        }
        _ => return Err(Failure::invalid("Give exactly one of `command` and `program`.")),
    };
    let spec = CommandSpec { read_only: args.read_only, ..spec };
    complete(spec, args.launch, AsUser { user: None }, args.scheduling.resource_class)
}

/// Whether the command can be expected to use no more disk.
pub fn needs_no_space(spec: &CommandSpec) -> bool {
    spec.read_only || classify::is_cleanup(spec)
}

/// A disk that is nearly full takes no heavy work, except to clean up.
pub fn fits_disk(spec: &CommandSpec, pressure: DiskPressure, free_bytes: u64) -> Result<(), Failure> {
    let is_weighted = matches!(spec.resource_class(), ResourceClass::Heavy | ResourceClass::IoHeavy);
    if pressure != DiskPressure::Critical || !is_weighted || needs_no_space(spec) {
        return Ok(());
    }
    let recovery = "Free some space first: rm, git clean and cache cleaning still run.";
    Err(Failure::new(Code::DiskPressure, format!("The worker's disk has only {free_bytes} bytes free. {recovery}"))
        .with("diskPressure", pressure.name())
        .with("freeBytes", free_bytes)
        .with("resourceClass", spec.resource_class().name())
        .with("recovery", recovery))
}

pub fn site_draining(site: &SiteId) -> Failure {
    let advice = "Its jobs will finish and its files can be reached. Try again later, or create a workspace elsewhere.";
    Failure::new(Code::SiteDraining, format!("The site {site} is being drained, so nothing was started. {advice}"))
}

/// What a job's record calls this kind of command.
pub fn mode(spec: &CommandSpec) -> &'static str {
    if spec.program.is_empty() { "shell" } else { "program" }
}

/// The command as a person would type it.
pub fn display(spec: &CommandSpec) -> String {
    if spec.program.is_empty() {
        return spec.shell_line.clone();
    }
    shlex::try_join(std::iter::once(&spec.program).chain(&spec.args).map(String::as_str)).unwrap_or_default()
}

/// The name under which a program is checked and then found on `PATH`.
pub fn program_name(given: &str) -> String {
    let name = given.trim().rsplit(['/', '\\']).next().unwrap_or_default().to_lowercase();
    name.strip_suffix(".exe").unwrap_or(&name).to_owned()
}

fn shell_line(line: ShellLine) -> CommandSpec {
    CommandSpec { shell_line: line.command, ..CommandSpec::default() }
}

fn bare_program(given: Program) -> Result<CommandSpec, Failure> {
    let program = program_name(&given.program);
    if program.is_empty() || given.program.trim().rsplit(['/', '\\']).next().is_some_and(|name| name.contains(' ')) {
        let shown = excerpt(&given.program, 80);
        return Err(Failure::invalid(format!(
            "`program` must be one name, not {shown:?}. Put its arguments in `args`."
        )));
    }
    Ok(CommandSpec { program, args: given.args, ..CommandSpec::default() })
}

fn complete(mut spec: CommandSpec, launch: Launch, user: AsUser, class: ClassChoice) -> Result<CommandSpec, Failure> {
    spec.working_dir = launch.working_dir.filter(|dir| !matches!(dir.trim(), "" | "." | "./")).unwrap_or_default();
    spec.timeout_seconds = launch.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS);
    spec.user = user.user.unwrap_or_default().trim().to_owned();
    let named = [("command", &spec.shell_line), ("program", &spec.program), ("working_dir", &spec.working_dir)];
    for (name, text) in named.into_iter().chain([("user", &spec.user)]).chain(spec.args.iter().map(|arg| ("args", arg)))
    {
        if text.contains('\0') {
            return Err(Failure::invalid(format!("`{name}` has a NUL character, which no program can be given.")));
        }
        if text.len() > MAX_ARGUMENT_BYTES {
            let size = format!("`{name}` is {} bytes, and the limit is {MAX_ARGUMENT_BYTES}", text.len());
            return Err(Failure::new(Code::LimitExceeded, format!("{size}. Write long text with devbox_write_file.")));
        }
    }
    let class = match class {
        ClassChoice::Auto => classify::classify(&spec),
        ClassChoice::Watch => ResourceClass::Watch,
        ClassChoice::Light => ResourceClass::Light,
        ClassChoice::Heavy => ResourceClass::Heavy,
        ClassChoice::IoHeavy => ResourceClass::IoHeavy,
        ClassChoice::Service => ResourceClass::Service,
    };
    if class == ResourceClass::Service {
        spec.timeout_seconds = 0;
    }
    spec.set_resource_class(class);
    Ok(spec)
}

fn shape(shaping: &Shaping) -> OutputShape {
    let keep = match shaping.output_mode {
        OutputMode::Head => Keep::Head,
        OutputMode::Tail => Keep::Tail,
        OutputMode::Summary => Keep::BothEnds,
    };
    OutputShape { keep: keep.into(), max_chars: shaping.max_output_chars, max_lines: shaping.max_output_lines }
}
