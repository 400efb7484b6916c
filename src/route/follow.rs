//! A pool whose layouts the fleet has a say in. Its routes are built again whenever those change.

use std::cell::{Cell, Ref, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::join;

use super::pool::{Site, arrange};
use super::{
    Answer, Context, Explanation, Invalidation, Node, Origin, Outlook, Plan, Route, Traits, Walk,
    unlabelled,
};
use crate::pool::Pool;
use crate::pool::fleet::Layouts;
use crate::protocol::{Command, Key, Reply, Request};

pub(super) struct Following {
    pool: Pool,
    layouts: Arc<Layouts>,
    site: RefCell<Site>,
    /// For the layouts of the config, which is how it is shown.
    configured: Rc<Node>,
    current: RefCell<Rc<Node>>,
    version: Cell<u64>,
    has_others: Cell<bool>,
}

impl Following {
    pub fn new(pool: &Pool, layouts: Arc<Layouts>, site: &Site, configured: Rc<Node>) -> Self {
        let Site { worker, zone, marks_tokens, .. } = site;
        let (worker, zone, marks_tokens) = (worker.clone(), zone.clone(), marks_tokens.clone());
        Self {
            pool: pool.clone(),
            layouts,
            site: Site { worker, zone, marks_tokens, reached: Vec::new() }.into(),
            current: configured.clone().into(),
            configured,
            version: Cell::new(0),
            has_others: Cell::new(false),
        }
    }

    #[inline]
    fn current(&self) -> Ref<'_, Rc<Node>> {
        if self.version.get() != self.layouts.version() {
            self.rebuild();
        }
        self.current.borrow()
    }

    #[cold]
    fn rebuild(&self) {
        self.version.set(self.layouts.version());
        let (Some(view), site) = (self.layouts.view(), &mut *self.site.borrow_mut()) else {
            return;
        };
        // A tree that has been replaced finishes as it began, since fills wait for it to end.
        if view.others.iter().any(|it| it.in_use.as_ptr() == Arc::as_ptr(&self.pool.in_use)) {
            return;
        }
        self.has_others.set(!view.others.is_empty());
        self.current.replace(arrange(&self.pool, &view.home, &view.others, site, Arc::default()));
        site.reached.clear();
    }

    /// A pool that does not warm has nothing to lose by a view that is a moment old.
    #[inline]
    fn is_cleared(&self, now: crate::clock::Time) -> bool {
        self.layouts.is_cleared(now) || self.pool.warm_for.is_zero()
    }

    async fn cleared(&self, context: &Context) -> Rc<Node> {
        let now = context.now();
        if !self.is_cleared(now) {
            self.layouts.await_clearance(now).await;
        }
        self.current().clone()
    }

    /// A request that may be repeated leaves beside the reading, and again if that brings news.
    async fn serve(&self, request: &Request, context: &Context) -> Reply {
        let (now, before) = (context.now(), self.current().clone());
        // An old view could fill from a layout that nobody invalidates any more.
        let must_wait = self.has_others.get() || !request.is_repeatable() || request.can_win();
        if must_wait || self.is_cleared(now) {
            return self.cleared(context).await.call(request, context).await;
        }
        let first = join(self.layouts.await_clearance(now), before.call(request, context)).await.1;
        let after = self.current().clone();
        if Rc::ptr_eq(&before, &after) {
            return first;
        }
        match after.call(request, context).await {
            again if again.is_miss() && request.command == Command::Delete && first.is_ok() => {
                first
            }
            again => Reply { sent: again.sent || first.sent || first.is_ok(), ..again },
        }
    }
}

impl Route for Following {
    fn describe(&self) -> String {
        self.configured.route.describe()
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        self.configured.route.branches()
    }

    #[inline]
    fn plan(&self, this: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        if !self.is_cleared(walk.now) {
            return Plan::call(this);
        }
        let current = self.current();
        current.route.plan(&current, request, walk)
    }

    fn outlook(&self, request: &Request, origin: &Origin) -> Outlook {
        self.current().route.outlook(request, origin)
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        Box::pin(self.serve(request, context))
    }

    fn invalidate<'a>(
        &'a self,
        key: &'a Key,
        how: &'a Invalidation,
        context: &'a Context,
    ) -> Answer<'a> {
        Box::pin(async { self.cleared(context).await.invalidate(key, how, context).await })
    }

    fn explain(&self, request: &Request, explanation: &mut Explanation) {
        let current = self.current().clone();
        current.route.explain(request, explanation);
    }

    fn traits(&self, traits: &mut Traits) {
        *traits = self.configured.traits.clone();
        // Another proxy's layout may turn up at any time.
        traits.fills |= !self.pool.warm_for.is_zero();
    }
}

/// A layout that is still invalidated, but no longer read.
pub(super) struct Fading(pub Rc<Node>);

impl Route for Fading {
    fn describe(&self) -> String {
        "fading".into()
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        unlabelled([&self.0])
    }

    fn call<'a>(&'a self, _: &'a Request, _: &'a Context) -> Answer<'a> {
        Box::pin(async { Reply::miss() })
    }
}
