//! Just enough HTTP/1.1 for requests without a body.

use std::convert::Infallible;
use std::io::{self, ErrorKind, Read, Write};

use mio::net::TcpStream;

const MAX_REQUEST_BYTES: usize = 8192;

pub struct Connection {
    stream: TcpStream,
    input: Box<[u8; MAX_REQUEST_BYTES]>,
    filled: usize,
    output: Vec<u8>,
}

impl Connection {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream, input: Box::new([0; _]), filled: 0, output: Vec::new() }
    }

    /// Answers requests until it cannot, and says why. Only `WouldBlock` leaves it usable.
    pub fn serve(&mut self, respond: impl Fn(&str) -> String) -> io::Error {
        let Err(reason) = self.try_serve(respond);
        reason
    }

    fn try_serve(&mut self, respond: impl Fn(&str) -> String) -> io::Result<Infallible> {
        loop {
            while !self.output.is_empty() {
                let written = self.stream.write(&self.output)?;
                self.output.drain(..written);
            }
            let mut headers = [httparse::EMPTY_HEADER; 32];
            let mut request = httparse::Request::new(&mut headers);
            let parsed = request.parse(&self.input[..self.filled]).map_err(io::Error::other)?;
            if let httparse::Status::Complete(used) = parsed {
                let body = respond(request.path.unwrap_or("/"));
                let length = body.len();
                write!(self.output, "HTTP/1.1 200 OK\r\ncontent-length: {length}\r\n\r\n{body}")?;
                self.input.copy_within(used..self.filled, 0);
                self.filled -= used;
                continue;
            }
            // A request that overflows the buffer also reads as the end.
            match self.stream.read(&mut self.input[self.filled..])? {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                length => self.filled += length,
            }
        }
    }
}
