//! Finds every use of a global variable in a compiled chunk, also in functions that have not run.
//!
//! Lua's compiler has already worked out which names are local. The format is that of `ldump.c`
//! and `lopcodes.h` in Lua 5.4, and the input is only ever what this process has just compiled.

const HEADER_BYTES: usize = 32;
const LOADK: u32 = 3;
const GETUPVAL: u32 = 9;
const GETTABUP: u32 = 11;
const GETTABLE: u32 = 12;
const SETTABUP: u32 = 15;
const EQK: u32 = 60;
const TEST: u32 = 66;
const TESTSET: u32 = 67;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    Read,
    /// A read that expects nil, as in `x or 0` and `x == nil`.
    Test,
    Write,
}

pub(super) struct Use {
    pub name: String,
    pub access: Access,
    /// The line of the name, or of the token after it.
    pub line: usize,
    pub is_top_level: bool,
}

#[derive(Default)]
pub(super) struct Names {
    /// Those of one function are in the order of its code.
    pub globals: Vec<Use>,
    pub locals: Vec<String>,
}

pub(super) fn names(dump: &[u8]) -> Option<Names> {
    let mut names = Names::default();
    Dump(dump.get(HEADER_BYTES..)?).function(None, &mut names)?;
    Some(names)
}

struct Dump<'a>(&'a [u8]);

impl<'a> Dump<'a> {
    fn bytes(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    fn number(&mut self) -> Option<usize> {
        let digits = self.bytes(1 + self.0.iter().position(|byte| byte & 0x80 != 0)?)?;
        Some(digits.iter().fold(0, |sum, digit| sum << 7 | usize::from(digit & 0x7f)))
    }

    fn string(&mut self) -> Option<&'a [u8]> {
        let len = self.number()?.saturating_sub(1);
        self.bytes(len)
    }

    fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (0..self.number()?).map(|_| item(self)).collect()
    }

    /// `outer` says which upvalues of the enclosing function are the script's environment.
    fn function(&mut self, outer: Option<&[bool]>, names: &mut Names) -> Option<()> {
        let (_source, first_line, _last_line) = (self.string()?, self.number()?, self.number()?);
        self.bytes(3)?;
        let code = self.list(|it| Some(u32::from_ne_bytes(it.bytes(4)?.try_into().ok()?)))?;
        let strings = self.list(|it| match it.bytes(1)?[0] & 0xf {
            3 => it.bytes(8).map(|_| None),
            4 => it.string().map(Some),
            _ => Some(None),
        })?;
        let is_environment = self.list(|it| {
            let &[is_local, index, _] = it.bytes(3)? else { return None };
            Some(outer.is_none_or(|it| is_local == 0 && it.get(usize::from(index)) == Some(&true)))
        })?;
        self.list(|it| it.function(Some(&is_environment), names))?;
        let lines = self.lines(first_line)?;
        let locals = self.list(|it| Some((it.string()?, it.number()?, it.number()?).0))?;
        self.list(Self::string)?;

        let text = |name: &[u8]| String::from_utf8_lossy(name).into_owned();
        names.locals.extend(locals.into_iter().map(text));
        for (at, &line) in lines.iter().enumerate() {
            if let Some((upvalue, constant, access)) = upvalue_field(code.get(at..)?)
                && is_environment.get(upvalue as usize) == Some(&true)
                && let Some(Some(name)) = strings.get(constant as usize)
            {
                names.globals.push(Use {
                    name: text(name),
                    access,
                    line,
                    is_top_level: outer.is_none(),
                });
            }
        }
        Some(())
    }

    /// The line of each instruction: a step from the one before, or else the next absolute line.
    fn lines(&mut self, mut line: usize) -> Option<Vec<usize>> {
        let steps = self.list(|it| Some(it.bytes(1)?[0].cast_signed()))?;
        let mut absolute = self.list(|it| Some((it.number()?, it.number()?).1))?.into_iter();
        let next = |step: i8| {
            line = match step {
                i8::MIN => absolute.next()?,
                _ => line.checked_add_signed(step.into())?,
            };
            Some(line)
        };
        steps.into_iter().map(next).collect()
    }
}

/// If `code` begins by indexing an upvalue with a constant: which of each, and what for.
fn upvalue_field(code: &[u32]) -> Option<(u32, u32, Access)> {
    // The operation, and its operands A, B and C.
    let parts =
        |at: usize| code.get(at).map(|it| (it & 0x7f, it >> 7 & 0xff, it >> 16 & 0xff, it >> 24));
    let read = |register: u32, next: usize| match parts(next) {
        Some((EQK | TEST, tested, ..) | (TESTSET, _, tested, _)) if tested == register => {
            Access::Test
        }
        _ => Access::Read,
    };
    match (parts(0)?, parts(1)?) {
        ((GETTABUP, target, upvalue, constant), _) => Some((upvalue, constant, read(target, 1))),
        ((SETTABUP, upvalue, constant, _), _) => Some((upvalue, constant, Access::Write)),
        // The long form, for a name of over 40 bytes or after a function's first 256 constants.
        ((GETUPVAL, table, upvalue, _), (LOADK, key, ..)) => match parts(2)? {
            (GETTABLE, target, b, c) if (b, c) == (table, key) => {
                Some((upvalue, code[1] >> 15, read(target, 3)))
            }
            _ => Some((upvalue, code[1] >> 15, Access::Write)),
        },
        _ => None,
    }
}
