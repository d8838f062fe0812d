//! Code generated from `wit/ws-host.wit`.
//!
//! One world holds every interface, so that there is one linker and one set of types.
//! [`Kind`](crate::Kind) checks that a guest keeps to its own world.

wasmtime::component::bindgen!({
    path: "../../wit",
    inline: "
        package ws:embedding;

        world everything {
            import ws:host/request@1.0.0;
            import ws:host/observe@1.0.0;
            import ws:host/decode@1.0.0;
            import ws:host/workspace@1.0.0;
            import ws:host/memory@1.0.0;
            import ws:host/reply@1.0.0;
            import ws:host/activations@1.0.0;
            import ws:host/branches@1.0.0;
            import ws:host/episodes@1.0.0;
            export ws:host/lifecycle@1.0.0;
            export ws:host/control@1.0.0;
            export ws:host/search@1.0.0;
            export ws:host/gating@1.0.0;
            export ws:host/curation@1.0.0;
        }
    ",
    imports: { default: trappable },
    with: {
        "ws:host/request.message": crate::resources::MessageIndex,
        "ws:host/episodes.episode": crate::resources::EpisodeResource,
        "ws:host/episodes.hit": crate::resources::HitResource,
    },
});
