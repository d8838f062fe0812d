//! The store's statements on SQLite, with FTS5 for the terms.

use rusqlite::types::{Assign, ValueRef};
use rusqlite::{ToSql, params_from_iter};

use crate::Error;
use crate::database::{Connection, Row, Value, values};

impl ToSql for Value<'_> {
    fn to_sql(&self, slot: Assign) -> rusqlite::Result<()> {
        match self {
            Self::Null => ValueRef::Null.to_sql(slot),
            Self::Integer(number) => number.to_sql(slot),
            Self::Real(number) => number.to_sql(slot),
            Self::Text(text) => text.to_sql(slot),
            Self::Blob(bytes) => bytes.to_sql(slot),
            Self::Ids(ids) => serde_json::json!(ids).to_string().to_sql(slot),
        }
    }
}

fn read(value: ValueRef<'_>) -> Value<'static> {
    match value {
        ValueRef::Null => Value::Null,
        ValueRef::Integer(number) => Value::Integer(number),
        ValueRef::Real(number) => Value::Real(number),
        ValueRef::Text(text) => String::from_utf8_lossy(text).into_owned().into(),
        ValueRef::Blob(bytes) => bytes.to_vec().into(),
    }
}

impl Connection for rusqlite::Connection {
    fn query(&self, sql: &str, values: &[Value<'_>]) -> Result<Vec<Row>, Error> {
        let mut statement = self.prepare_cached(sql)?;
        let columns = 0..statement.column_count();
        let rows = statement.query_map(params_from_iter(values), |row| {
            columns.clone().map(|column| row.get_ref(column).map(read)).collect()
        })?;
        Ok(rows.collect::<Result<_, _>>()?)
    }

    fn execute(&self, sql: &str, values: &[Value<'_>]) -> Result<usize, Error> {
        Ok(self.prepare_cached(sql)?.execute(params_from_iter(values))?)
    }

    fn among(&self) -> &'static str {
        "IN (SELECT value FROM json_each(?1))"
    }

    fn next_id(&self) -> Result<i64, Error> {
        let last = self.ids("SELECT seq FROM sqlite_sequence WHERE name = 'episodes'", &[])?;
        Ok(last.first().map_or(1, |last| last + 1))
    }

    fn put_terms(&self, ns: i64, id: i64, terms: &[String]) -> Result<(), Error> {
        let words: Vec<String> = terms.iter().map(|term| format!("{ns}:{term}")).collect();
        let sql = "INSERT OR REPLACE INTO terms (rowid, words) VALUES (?1, ?2)";
        Connection::execute(self, sql, values![id, words.join(" ")]).map(drop)
    }

    fn holders(&self, ns: i64, term: &str, limit: usize) -> Result<Vec<i64>, Error> {
        let sql = "SELECT rowid FROM terms WHERE terms MATCH ?1 ORDER BY rowid DESC LIMIT ?2";
        // A term holds no quote, so this is one token and never FTS5's syntax.
        self.ids(sql, values![format!("\"{ns}:{term}\""), limit])
    }

    fn renew_epoch(&self, ns: i64) -> Result<(), Error> {
        let sql = "UPDATE namespaces SET epoch = lower(hex(randomblob(16))) WHERE id = ?1";
        Connection::execute(self, sql, values![ns]).map(drop)
    }

    fn schedule_erasure(&self) -> Result<(), Error> {
        Ok(self.execute_batch("INSERT INTO erasures DEFAULT VALUES")?)
    }
}
