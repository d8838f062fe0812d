//! `ws-host memory`: the store of episodes. It may be in use by a server meanwhile.

mod namespaces;
mod owners;

use std::io;
use std::path::PathBuf;

use anyhow::Result;
use ws_runtime::ConfigArgs;

use self::owners::Access;

const EXAMPLES: &str = r#"An import has one episode a line, and needs only some text:
  {"outcome": "The staging database listens on port 5433."}

Examples:
  ws-host memory list                                      The namespaces
  ws-host memory list --namespace project-x                Its episodes
  ws-host memory export --out backup.jsonl                 Every namespace
  ws-host memory import notes.jsonl --namespace project-x  Add episodes
  ws-host memory forget --namespace project-x --id 7       Erase one
  ws-host memory owners                                    Everyone who has memory
  ws-host memory move --owner 9f86d081 --to-tenant acme    Hand a lost key's memory on"#;

/// The subcommands of `memory`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List every tenant and key that has memory, whether or not the settings still name it
    Owners {
        /// Print JSON instead of a table
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        settings: ConfigArgs,
    },
    /// Give all of an owner's namespaces to a tenant; two of one name become one
    Move {
        /// The tenant that gets them
        #[arg(long, value_name = "NAME")]
        to_tenant: String,
        #[command(flatten)]
        access: Access,
    },
    /// List the namespaces, or the episodes of one
    List {
        /// The namespace whose episodes to list
        #[arg(long)]
        namespace: Option<String>,
        /// List only so many of the newest episodes
        #[arg(long, requires = "namespace")]
        limit: Option<usize>,
        /// Print JSON instead of a table
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        access: Access,
    },
    /// Write episodes as JSON lines
    Export {
        /// The namespace to export [default: all]
        #[arg(long)]
        namespace: Option<String>,
        /// The file to write [default: stdout]
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
        #[command(flatten)]
        access: Access,
    },
    /// Add episodes from JSON lines, all or none; those imported before are skipped
    Import {
        /// The file to read, or - for stdin
        file: PathBuf,
        /// The namespace to add to [default: the one that each line names]
        #[arg(long)]
        namespace: Option<String>,
        #[command(flatten)]
        access: Access,
    },
    /// Erase a namespace, some of its episodes, or all that an owner has
    Forget {
        /// The namespace
        #[arg(long, required_unless_present = "all")]
        namespace: Option<String>,
        /// Erase every namespace of the owner
        #[arg(long, conflicts_with_all = ["namespace", "ids"])]
        all: bool,
        /// Erase only these episodes
        #[arg(long = "id", value_name = "ID", value_delimiter = ',')]
        ids: Vec<i64>,
        #[command(flatten)]
        access: Access,
    },
}

/// Runs the subcommand.
pub fn run(args: Args) -> Result<()> {
    let outcome = match args.command {
        Command::List { namespace: None, json, access, .. } => access.load()?.namespaces(json),
        Command::List { namespace: Some(namespace), limit, json, access } => {
            access.load()?.episodes(&namespace, limit.unwrap_or(usize::MAX), json)
        }
        Command::Export { namespace, out, access } => {
            access.load()?.export(namespace.as_deref(), out.as_deref())
        }
        Command::Import { file, namespace, access } => {
            access.load()?.import(&file, namespace.as_deref())
        }
        Command::Forget { namespace, ids, access, .. } => access.load()?.forget(namespace, &ids),
        Command::Owners { json, settings } => owners::list(&settings.source()?.load()?, json),
        Command::Move { to_tenant, access } => access.load()?.move_to(&to_tenant),
    };
    outcome.or_else(|error| if is_closed_pipe(&error) { Ok(()) } else { Err(error) })
}

/// Whether the reader of stdout, such as `head`, has closed the pipe.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let cause = match error.downcast_ref::<ws_memory::Error>() {
        Some(ws_memory::Error::Io(cause)) => Some(cause),
        _ => error.downcast_ref::<io::Error>(),
    };
    cause.is_some_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}
