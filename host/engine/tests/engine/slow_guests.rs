use std::sync::mpsc;

use ws_engine::*;

use crate::support::*;

/// Notes what it reads of each step, once `pause` has returned.
fn reading(engine: &Engine, mut pause: impl FnMut(u32) + Send + 'static) -> Request {
    controlled(request(engine, prompt(0, 20), 6), move |control, now| {
        pause(now.step);
        control.note("top".into(), &format!("{:?}", control.top(1)?[0].0))?;
        control.note("residual".into(), &format!("{:.2}", control.residual(1)?[0]))
    })
}

#[test]
fn others_run_to_their_end_while_a_guest_is_stuck_and_it_then_reads_its_own_step() {
    let engine = engine();
    let ((stuck, is_stuck), (go, wait)) = (mpsc::channel(), mpsc::channel());
    let slow = reading(&engine, move |step| {
        if step == 2 {
            stuck.send(()).unwrap();
            wait.recv().unwrap()
        }
    });
    // The second one's guest is queued behind the first's.
    let mut both = engine.submit_all(vec![slow, reading(&engine, |_| ())]).unwrap();
    is_stuck.recv().unwrap();
    let quick = collect(both.remove(1)).unwrap();
    assert_eq!(run(&engine, request(&engine, prompt(1, 9), 30)).reply.len(), 30);
    go.send(()).unwrap();

    let slow = collect(both.remove(0)).unwrap();
    assert_same(&slow.reply, &quick.reply);
    let notes = |run: &Run| {
        run.outcome.trace.notes.iter().map(|note| note.value.clone()).collect::<Vec<_>>()
    };
    assert_eq!((notes(&slow).len(), notes(&slow)), (12, notes(&quick)));
}

#[test]
fn a_request_that_is_abandoned_while_its_guest_runs_gives_back_its_pages() {
    let engine = cramped_engine(8);
    let ((stuck, is_stuck), (go, wait)) = (mpsc::channel(), mpsc::channel());
    let slow = controlled(request(&engine, prompt(0, 150), 60), move |_, _| {
        stuck.send(()).unwrap();
        wait.recv().unwrap();
        Ok(())
    });
    let abandoned = engine.submit(slow).unwrap();
    is_stuck.recv().unwrap();
    let next = engine.submit(request(&engine, prompt(1, 150), 5)).unwrap();
    drop(abandoned);
    go.send(()).unwrap();
    assert_eq!(collect(next).unwrap().reply.len(), 5);
}
