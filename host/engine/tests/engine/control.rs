use ws_engine::*;

use crate::support::*;

#[test]
fn after_a_rewind_across_the_windows_edge_the_reply_is_as_if_it_had_never_gone_there() {
    let engine = cramped_engine(12);
    let penalised = || {
        let sampling =
            SamplingParams { temperature: 0.0, frequency_penalty: 1.5, ..Default::default() };
        Request { sampling, ..request(&engine, prompt(0, 110), 120) }
    };
    let mut detoured = false;
    let request = controlled(penalised(), move |control, now| {
        match now.step {
            9 if !detoured => control.force(prompt(5, 100))?,
            89 if !detoured => detoured = control.rewind(80) == 80,
            _ => {}
        }
        Ok(())
    });
    request.control.withhold(79).unwrap();
    let found = run(&engine, request);
    assert_eq!(
        found.outcome.trace.steps.iter().filter(|step| step.rewound && step.forced).count(),
        80
    );
    assert_same(&found.reply, &run(&engine, penalised()).reply);
}

#[test]
fn only_unseen_tokens_can_be_rewound_and_the_total_is_bounded() {
    let engine = engine();
    let control =
        engine.control(ControlOptions { max_rewound: 7, trace: true, ..Default::default() });
    control.withhold(2).unwrap();
    let request = Request { max_tokens: Some(10), ..Request::new(prompt(0, 5), control) };
    let request = controlled(request, |control, now| match now.step {
        6 => control.note("undone".into(), &control.rewind(99).to_string()),
        _ => Ok(()),
    });
    let found = run(&engine, request);
    let undone: Vec<_> =
        found.outcome.trace.notes.iter().map(|note| note.value.as_u64().unwrap()).collect();
    assert_eq!(undone, [3, 3, 1, 0]);
    assert_eq!(found.reply.len(), 10);
}

#[test]
fn a_setting_holds_from_the_next_step_until_it_is_replaced() {
    let engine = engine();
    let request = controlled(request(&engine, prompt(0, 5), 20), |control, now| {
        match now.step {
            1 => control.bias(vec![(8, 100.0)])?,
            3 => control.allow(Some(vec![1 << 5]))?,
            4 => control.force(vec![900, 901])?,
            7 => control.halt("enough".into()),
            _ => {}
        }
        Ok(())
    });
    request.control.force(vec![1, 2]).unwrap();
    let found = run(&engine, request);
    assert_eq!(found.tokens(), [1, 2, 8, 8, 5, 900, 901, 5]);
    assert_eq!(found.outcome.finish, Finish::Halted("enough".into()));
}

#[test]
fn a_faulty_controller_ends_only_its_own_request() {
    let engine = engine();
    let faulty = controlled(request(&engine, prompt(0, 5), 20), |control, _| {
        control.steer(1, Some(vec![f32::NAN; 64]))
    });
    let mut both = engine.submit_all(vec![faulty, request(&engine, prompt(1, 5), 20)]).unwrap();
    assert_eq!(collect(both.remove(1)).unwrap().reply.len(), 20);
    let error = collect(both.remove(0)).unwrap_err().to_string();
    assert!(error.contains("`scripted`") && error.contains("NaN"), "{error}");
}

#[test]
fn the_engine_outlives_a_panic_in_a_step() {
    let engine = engine();
    let request = controlled(request(&engine, prompt(0, 5), 20), |_, _| panic!("on purpose"));
    assert!(collect(engine.submit(request).unwrap()).is_err());
    assert_eq!(run(&engine, crate::support::request(&engine, prompt(0, 5), 20)).reply.len(), 20);
}
