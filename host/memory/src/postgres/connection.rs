//! The store's statements on PostgreSQL.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use tokio_postgres::Statement;
use tokio_postgres::types::private::BytesMut;
use tokio_postgres::types::{FromSql, IsNull, ToSql, Type, to_sql_checked};

use super::client::Client;
use super::failure;
use crate::Error;
use crate::database::{Connection, Row, Value, to_floats, values};
use crate::text::head;

/// Well within what an index entry holds.
const MAX_TERM_BYTES: usize = 512;

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// PostgreSQL's text cannot hold U+0000. So U+0001 is an escape, for that and for itself.
fn escape(text: &str) -> String {
    text.replace('\u{1}', "\u{1}1").replace('\0', "\u{1}0")
}

fn unescape(text: &str) -> String {
    text.replace("\u{1}0", "\0").replace("\u{1}1", "\u{1}")
}

impl ToSql for Value<'_> {
    fn to_sql(&self, kind: &Type, out: &mut BytesMut) -> Result<IsNull, Failure> {
        match self {
            Self::Null => Ok(IsNull::Yes),
            Self::Integer(number) if *kind == Type::INT4 => {
                i32::try_from(*number)?.to_sql(kind, out)
            }
            Self::Integer(number) => number.to_sql_checked(kind, out),
            Self::Real(number) => number.to_sql_checked(kind, out),
            Self::Text(text) => escape(text).to_sql_checked(kind, out),
            // pgvector's form: the width, two unused bytes, and big-endian F32.
            Self::Blob(bytes) if kind.name() == "vector" => {
                let floats = to_floats(bytes);
                out.extend(u16::try_from(floats.len())?.to_be_bytes().into_iter().chain([0, 0]));
                out.extend(floats.flat_map(f32::to_be_bytes));
                Ok(IsNull::No)
            }
            Self::Blob(bytes) => (&**bytes).to_sql_checked(kind, out),
            Self::Ids(ids) => ids.to_sql_checked(kind, out),
        }
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

impl FromSql<'_> for Value<'static> {
    fn from_sql(kind: &Type, raw: &[u8]) -> Result<Self, Failure> {
        Ok(match kind.name() {
            "int8" => i64::from_sql(kind, raw)?.into(),
            "float8" => Self::Real(f64::from_sql(kind, raw)?),
            "text" => unescape(str::from_utf8(raw)?).into(),
            "bytea" => raw.to_vec().into(),
            "vector" => raw
                .chunks(4)
                .skip(1)
                .flat_map(|word| word.iter().rev())
                .copied()
                .collect::<Vec<_>>()
                .into(),
            other => return Err(format!("no column has the type {other}").into()),
        })
    }

    fn from_sql_null(_: &Type) -> Result<Self, Failure> {
        Ok(Self::Null)
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

pub(super) struct Session {
    client: Client,
    statements: RefCell<HashMap<String, Statement>>,
    /// The id that [`Connection::next_id`] has promised in this transaction.
    reserved: Cell<Option<i64>>,
    pub in_transaction: Cell<bool>,
}

impl Session {
    pub fn new(client: Client) -> Self {
        let (statements, reserved, in_transaction) = Default::default();
        Self { client, statements, reserved, in_transaction }
    }

    /// Whether the server still answers.
    pub fn is_alive(&self) -> bool {
        self.client.is_alive()
    }

    /// Runs statements that begin or end a transaction.
    pub fn control(&self, sql: &str, opens: bool) -> Result<(), Error> {
        self.reserved.set(None);
        self.in_transaction.set(true);
        self.client.run(sql)?;
        self.in_transaction.set(opens);
        Ok(())
    }

    fn statement(&self, sql: &str) -> Result<Statement, Error> {
        let mut statements = self.statements.borrow_mut();
        if !statements.contains_key(sql) {
            let prepared =
                self.client.call(async |client| client.prepare(&sql.replace('?', "$")).await)?;
            statements.insert(sql.into(), prepared);
        }
        Ok(statements[sql].clone())
    }
}

fn parameters<'a>(values: &'a [Value<'a>]) -> Vec<&'a (dyn ToSql + Sync)> {
    values.iter().map(|value| value as _).collect()
}

impl Connection for Session {
    fn query(&self, sql: &str, values: &[Value<'_>]) -> Result<Vec<Row>, Error> {
        let statement = self.statement(sql)?;
        let rows =
            self.client.call(async |client| client.query(&statement, &parameters(values)).await)?;
        let read = |row: tokio_postgres::Row| {
            (0..row.len()).map(|column| row.try_get::<_, Value<'_>>(column)).collect()
        };
        rows.into_iter().map(read).collect::<Result<_, _>>().map_err(failure)
    }

    fn execute(&self, sql: &str, values: &[Value<'_>]) -> Result<usize, Error> {
        let statement = self.statement(sql)?;
        let changed = self
            .client
            .call(async |client| client.execute(&statement, &parameters(values)).await)?;
        Ok(changed as usize)
    }

    fn among(&self) -> &'static str {
        "= ANY(?1)"
    }

    fn next_id(&self) -> Result<i64, Error> {
        let id = self.take_id()?;
        self.reserved.set(Some(id));
        Ok(id)
    }

    fn take_id(&self) -> Result<i64, Error> {
        let fresh = || Ok(self.ids("SELECT nextval('episode_ids')", &[])?[0]);
        self.reserved.take().map_or_else(fresh, Ok)
    }

    fn put_terms(&self, ns: i64, id: i64, terms: &[String]) -> Result<(), Error> {
        self.execute("DELETE FROM terms WHERE episode = ?1", values![id])?;
        let terms: Vec<&str> = terms.iter().map(|term| head(term, MAX_TERM_BYTES)).collect();
        let sql = "INSERT INTO terms SELECT DISTINCT ?1::bigint, term, ?2::bigint
                   FROM unnest(string_to_array(?3, E'\\n')) AS term";
        self.execute(sql, values![ns, id, terms.join("\n")]).map(drop)
    }

    fn holders(&self, ns: i64, term: &str, limit: usize) -> Result<Vec<i64>, Error> {
        // Ordering by the whole key keeps the planner to that index.
        let sql = "SELECT episode FROM terms WHERE namespace = ?1 AND term BETWEEN ?2 AND ?2
                   ORDER BY term DESC, episode DESC LIMIT ?3";
        self.ids(sql, values![ns, head(term, MAX_TERM_BYTES), limit])
    }
}
