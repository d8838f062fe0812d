//! The period that an English cue names, such as "last week" or "in March 2024".

use std::ops::RangeInclusive;

use chrono::{DateTime, Datelike, Days, Month, Months, NaiveDate, NaiveTime, Weekday};

/// People tell of an event for about this long afterwards.
const AFTERMATH_SECONDS: i64 = 8 * 86_400;
/// A cue with more words beside its period has a subject of its own.
const BRIEF_WORDS: usize = 6;
const COUNTS: [&str; 10] =
    ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"];

/// The first day, and the day after the last.
type Span = (NaiveDate, NaiveDate);

pub(crate) struct Period {
    pub times: RangeInclusive<i64>,
    /// The cue's words that name it, in lower case.
    pub words: Vec<String>,
    /// Whether the cue asks what someone in the log did then, so that anything from then may
    /// answer it. "Who won yesterday?" does not.
    pub is_subject: bool,
}

impl Period {
    /// The first period in `text`.
    pub fn find(text: &str, now: i64, names_speaker: bool) -> Option<Self> {
        let today = DateTime::from_timestamp(now, 0)?.date_naive();
        let lower = text.to_lowercase();
        let words = lower.split(|letter: char| !letter.is_alphanumeric() && letter != '-');
        let words: Vec<&str> = words.filter(|word| !word.is_empty()).collect();
        let (at, (length, span)) = (0..words.len()).find_map(|at| {
            let before = at.checked_sub(1).map_or("", |before| words[before]);
            Some((
                at,
                absolute(&words[at..], before, today).or_else(|| relative(&words[at..], today))?,
            ))
        })?;
        let [start, end] =
            [span.0, span.1].map(|day| day.and_time(NaiveTime::MIN).and_utc().timestamp());
        let has = |wanted: &[&str]| words.iter().any(|word| wanted.contains(word));
        let is_brief = words.len() - length <= BRIEF_WORDS;
        // "What should I cook today?" is about the future.
        (end <= now || has(&["did", "have", "was", "were", "happened"])).then(|| Self {
            times: start..=end - 1,
            words: words[at..at + length].iter().map(|&word| word.into()).collect(),
            is_subject: names_speaker
                || (is_brief && has(&["i", "we", "you", "my", "our", "happened"])),
        })
    }

    /// The period and the days after it in which its events are still news.
    pub fn with_aftermath(&self) -> RangeInclusive<i64> {
        *self.times.start()..=self.times.end() + AFTERMATH_SECONDS
    }
}

fn days(first: NaiveDate, count: u64) -> Option<Span> {
    Some((first, first.checked_add_days(Days::new(count))?))
}

fn months(year: i32, month: u32, count: u32) -> Option<Span> {
    let first = NaiveDate::from_ymd_opt(year, month, 1)?;
    Some((first, first.checked_add_months(Months::new(count))?))
}

/// A date, a month or a year at the start of `words`, and how many of them it takes.
fn absolute(words: &[&str], before: &str, today: NaiveDate) -> Option<(usize, Span)> {
    let word = |at: usize| words.get(at).copied().unwrap_or_default();
    let month = |at| word(at).parse::<Month>().ok().map(|month| month.number_from_month());
    let year = |at| word(at).parse::<i32>().ok().filter(|year| (1970..2200).contains(year));
    let day = |at| {
        word(at)
            .trim_end_matches(['s', 't', 'n', 'd', 'r', 'h'])
            .parse::<u32>()
            .ok()
            .filter(|day| *day <= 31)
    };
    if let Ok(date) = NaiveDate::parse_from_str(word(0), "%F") {
        return Some((1, days(date, 1)?));
    }
    let is_introduced = ["in", "during", "of", "last"].contains(&before);
    let gap = 1 + usize::from(word(1) == "of");
    let (length, day, month) = match (day(0).zip(month(gap)), month(0)) {
        (Some((day, month)), _) => (gap + 1, Some(day), month),
        (_, Some(month)) if day(1).is_some() => (2, day(1), month),
        // Alone, "may" and "march" are more often verbs.
        (_, Some(month)) if is_introduced || year(1).is_some() => (1, None, month),
        _ => return Some((1, months(year(0).filter(|_| is_introduced)?, 1, 12)?)),
    };
    let latest = today.year() - i32::from((month, day.unwrap_or(1)) > (today.month(), today.day()));
    let (length, year) = year(length).map_or((length, latest), |year| (length + 1, year));
    let span = match day {
        Some(day) => days(NaiveDate::from_ymd_opt(year, month, day)?, 1),
        None => months(year, month, 1),
    };
    Some((length, span?))
}

/// The same for a period that is counted back from today.
fn relative(words: &[&str], today: NaiveDate) -> Option<(usize, Span)> {
    let ago = |count: u64| today.checked_sub_days(Days::new(count));
    let since = |weekday: Weekday| u64::from(today.weekday().days_since(weekday));
    let (monday, first) = (ago(since(Weekday::Mon))?, today.with_day(1)?);
    let tomorrow = today.succ_opt()?;
    let unit = |word: &str| {
        let units = [("day", 1), ("week", 7), ("month", 30), ("year", 365)];
        units
            .into_iter()
            .find(|(name, _)| word.trim_end_matches('s') == *name)
            .map(|(_, days)| days)
    };
    let count = |word: &str| match word {
        "a" => Some(1),
        "few" => Some(3),
        _ => word
            .parse::<u16>()
            .ok()
            .map(u64::from)
            .or_else(|| (1..).zip(COUNTS).find(|named| named.1 == word).map(|named| named.0)),
    };
    Some(match words {
        ["today", ..] => (1, days(today, 1)?),
        ["yesterday", ..] => (1, days(ago(1)?, 1)?),
        ["this", "morning" | "afternoon" | "evening", ..] => (2, days(today, 1)?),
        ["last", "night", ..] => (2, days(ago(1)?, 2)?),
        ["this", "week", ..] => (2, (monday, tomorrow)),
        ["this", "month", ..] => (2, (first, tomorrow)),
        ["this", "year", ..] => (2, months(today.year(), 1, 12)?),
        ["last", "weekend", ..] => (2, days(ago(since(Weekday::Mon) + 2)?, 2)?),
        // These two cover both the calendar's sense and "about that long ago".
        ["last", "week", ..] => (2, (ago(since(Weekday::Mon) + 7)?, monday.max(ago(3)?))),
        ["last", "month", ..] => {
            (2, (first.checked_sub_months(Months::new(1))?.min(ago(31)?), first.max(ago(21)?)))
        }
        ["last", "year", ..] => (2, months(today.year() - 1, 1, 12)?),
        ["last" | "past", number, name, ..] if count(number).is_some() => {
            (3, (ago(count(number)? * unit(name)?)?, tomorrow))
        }
        ["past", name, ..] => (2, (ago(unit(name)?)?, tomorrow)),
        ["last", name, ..] => (2, days(ago((since(name.parse().ok()?) + 6) % 7 + 1)?, 1)?),
        [number, name, "ago", ..] => {
            let (middle, slack) = (count(number)? * unit(name)?, unit(name)? / 2);
            (3, days(ago(middle + slack)?, 2 * slack + 1)?)
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::date;

    /// Noon on Wednesday, 13 March 2024.
    const NOW: i64 = 1_710_331_200;

    fn span(text: &str) -> Option<String> {
        let times = Period::find(text, NOW, false)?.times;
        Some(format!("{} {}", date(*times.start()), date(*times.end())))
    }

    #[test]
    fn dates_and_relative_periods_are_read() {
        for (text, expected) in [
            ("What did I eat yesterday?", "2024-03-12 2024-03-12"),
            ("What did I say today?", "2024-03-13 2024-03-13"),
            ("Who rang last week?", "2024-03-04 2024-03-10"),
            ("Who rang last Wednesday?", "2024-03-06 2024-03-06"),
            ("Who rang last month?", "2024-02-01 2024-02-29"),
            ("Who rang two weeks ago?", "2024-02-25 2024-03-02"),
            ("Who did I see in the past 3 days?", "2024-03-10 2024-03-13"),
            ("Who rang on 7 July, 2023?", "2023-07-07 2023-07-07"),
            ("Who rang on May 3rd?", "2023-05-03 2023-05-03"),
            ("Who rang on the 1st of March?", "2024-03-01 2024-03-01"),
            ("Who rang in October?", "2023-10-01 2023-10-31"),
            ("Who rang on 2022-02-28?", "2022-02-28 2022-02-28"),
            ("Who rang in 2021?", "2021-01-01 2021-12-31"),
        ] {
            assert_eq!(span(text).as_deref(), Some(expected), "{text}");
        }
    }

    #[test]
    fn other_words_and_numbers_are_no_period() {
        for text in [
            "May I ask?",
            "Is 2021 my code?",
            "What should I cook today?",
            "in 99999",
            "last 99999 years ago",
        ] {
            assert_eq!(span(text), None, "{text}");
        }
    }
}
